"""An engine with plan and index that knows only the fixed formats: it imports nothing of multikv.

`plain_engine.py HELLO [EDITS]`: HELLO is JSON that replaces fields of its hello. EDITS is a file,
read before each answer, of [op, path, value] to set and [op, path] to delete.
"""

import json
import sys
from math import lcm, prod
from pathlib import Path

HELLO = {"name": "plain", "levels": ["plan", "index"], "policies": ["published"]}
DTYPES = {"int64": 8, "float32": 4, "int32": 4, "bfloat16": 2, "float16": 2}
EVERY = {"name", "layer", "block_tokens", "kind", "stride_align", "draft"}
PAGED = EVERY | {"dtype", "keep", "tokens_per_row"}
FIELDS = {
    "kv": PAGED | {"heads", "key_dim", "value_dim"},
    "latent": PAGED | {"dim", "page_align"},
    "state": EVERY | {"tensors"},
}
OPTIONS = {"policy", "layout", "memory_bytes", "max_len", "step_tokens", "prefix_caching"}
OPTIONS |= {"draft_tokens", "checkpoint_blocks", "hybrid"}


class Refusal(Exception):
    pass


def check_request(request, hello):
    """Crashes unless multikv keeps its side of the protocol."""
    assert request["op"] in hello["levels"]
    assert "null" not in json.dumps(request)
    assert set(request["topology"]) - {"groups"} == {"multikv", "name", "caches"}
    for cache in request["topology"]["caches"]:
        assert set(cache) - {"span", "row_bytes", "page_bytes"} == FIELDS[cache["kind"]]
    if request["op"] == "plan":
        assert set(request["options"]) - {"max_groups"} == OPTIONS
        assert request["options"]["policy"] in hello["policies"]
        assert request["options"]["layout"] in hello["layouts"]


def ceil(number, divisor):
    return -(-number // divisor)


def page(cache):
    if cache["kind"] == "state":
        content = sum(prod(t["shape"]) * DTYPES.get(t["dtype"], 1) for t in cache["tensors"])
    else:
        width = cache.get("dim") or cache["key_dim"] + cache["value_dim"]
        row = cache.get("row_bytes", width * DTYPES.get(cache["dtype"], 1))
        content = cache.get("heads", 1) * (cache["block_tokens"] // cache["tokens_per_row"]) * row
    align = cache.get("page_align", 1)
    return cache.get("page_bytes", ceil(content, align) * align)


def table(cache):
    size = page(cache) if cache["kind"] == "state" else 0
    return cache.get("keep", "state"), cache.get("span", 0), cache["block_tokens"], size


def describe(members, options):
    keep, span, block, _ = table(members[0])
    longest, step = options["max_len"], options["step_tokens"]
    snapshots = options["prefix_caching"] * (1 + options["checkpoint_blocks"])
    need = {
        "all": ceil(longest, block),
        "window": ceil(min(span - 1 + step, longest), block) + 1,
        "chunk": ceil(min(span + step, longest), block),
        "ring": 1,
        "state": 1 + options["draft_tokens"] + snapshots,
    }[keep]
    names = [cache["name"] for cache in members]
    group = {"caches": names, "keep": keep, "block_tokens": block, "blocks_per_request": need}
    return group | ({"span": span} if span else {})


def grouping(topology, policy):
    """Its own policy pairs the caches that can share a table, from the last to the first."""
    if policy == "published":
        by_name = {cache["name"]: cache for cache in topology["caches"]}
        return [[by_name[name] for name in names] for names in topology["groups"]]
    buckets = {}
    for cache in reversed(topology["caches"]):
        buckets.setdefault(table(cache), []).append(cache)
    return [b[n : n + 2] for b in buckets.values() for n in range(0, len(b), 2)]


def plan(request):
    topology, options = request["topology"], request["options"]
    members = grouping(topology, options["policy"])
    if any(table(cache) != table(group[0]) for group in members for cache in group):
        raise Refusal("incompatible_pages")
    align = lcm(*(cache["stride_align"] for cache in topology["caches"]))
    width = ceil(max(sum(map(page, group)) for group in members), align) * align
    groups = [describe(group, options) for group in members]
    blocks, need = options["memory_bytes"] // width, sum(g["blocks_per_request"] for g in groups)
    if blocks - 1 < need:
        raise Refusal("out_of_memory")
    pages = {}
    for group in members:
        loose = dict.fromkeys(("name", "layer", "draft", "keep", "span"))
        shapes, offset = [cache | loose for cache in group], 0
        for cache in sorted(group, key=lambda cache: shapes.index(cache | loose)):
            pages[cache["name"]] = {"offset": offset, "stride": width, "bytes": page(cache)}
            offset += page(cache)
    capacity = int(blocks / need * options["max_len"])
    pool = {"block_bytes": width, "num_blocks": blocks, "capacity_tokens": capacity}
    return {"groups": groups, "pages": pages} | pool


def index(request):
    caches = {cache["name"]: cache for cache in request["topology"]["caches"]}
    entries = [
        {"name": name, "group": number, "layer": caches[name]["layer"]}
        for number, group in enumerate(request["plan"]["groups"])
        for name in group["caches"]
    ]
    paged = [entry for entry in entries if caches[entry["name"]]["kind"] != "state"]
    states = sorted((e for e in entries if e not in paged), key=lambda entry: entry["layer"])
    for payload, container in (("paged", paged), ("recurrent", states)):
        for slot, entry in enumerate(container):
            entry |= {"payload": payload, "slot": slot}
    return {
        "size": len(entries),
        "num_groups": len({entry["group"] for entry in entries}),
        "num_published_groups": len(request["plan"]["groups"]),
        "num_paged_groups": len({entry["group"] for entry in paged}),
        "num_paged": len(paged),
        "num_recurrent": len(states),
        "entries": entries,
    }


def edit(answer, op):
    edits = json.loads(Path(sys.argv[2]).read_text()) if len(sys.argv) > 2 else []
    for _, (*parents, last), *value in (each for each in edits if each[0] == op):
        place = answer
        for key in parents:
            place = place[key]
        if value:
            place[last] = value[0]
        else:
            del place[last]
    return answer


def main():
    hello = HELLO | {"layouts": ["block"]} | json.loads(sys.argv[1])
    for line in sys.stdin:
        request = json.loads(line)
        try:
            if request["op"] == "hello":
                answer = {"result": dict(hello)}
            else:
                check_request(request, hello)
                answer = {"result": {"plan": plan, "index": index}[request["op"]](request)}
        except Refusal as refusal:
            answer = {"error": {"code": str(refusal), "message": "refused"}}
        print(json.dumps(edit({"id": request["id"]} | answer, request["op"])), flush=True)


if __name__ == "__main__":
    main()
