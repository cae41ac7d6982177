"""Each limit refuses what is past it, and docs/formats.md lists them all."""

import io
import json
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.backends.protocol.server import serve
from multikv_conformance.golden.shipped import FOLDER
from multikv_contract import BadInput, limits
from multikv_contract.json_text import parse_json

OPTIONS = {"policy": "vllm", "layout": "block", "memory_bytes": 2**34, "max_len": 2**16}
READERS = [["plan"], ["topology"], ["diff", "g.json"], ["golden", "check"], ["golden", "update"]]


def answers(*requests):
    lines = [json.dumps({"id": number} | request) for number, request in enumerate(requests)]
    output = io.BytesIO()
    candidate = load_candidate(("--backend", "optimized"))
    serve(candidate, io.BytesIO("\r\n\r\n".join(lines).encode("utf-8-sig")), output)
    return [json.loads(line) for line in output.getvalue().splitlines()]


def test_the_table_has_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf-8")
    scales = {"": 1, " MiB": 2**20, " GiB": 2**30, " TiB": 2**40}
    rows = re.findall(r"\| ([\d,]+)( \wiB|) \| `(MAX_\w+)` \|", page)
    listed = {name: int(number.replace(",", "")) * scales[unit] for number, unit, name in rows}
    assert listed == {name: value for name, value in vars(limits).items() if name.isupper()}


@pytest.mark.parametrize("command", [*READERS, ["check", "--known"]])
def test_a_file_that_never_ends(multikv, command):
    result = multikv(*[word.replace("g.json", "/dev/zero") for word in command], "/dev/zero")
    assert result.output == "multikv: /dev/zero: is larger than the limit of 64 MiB\n"


def test_a_request_that_never_ends():
    with open("/dev/zero", "rb") as zeros, pytest.raises(BadInput, match="line longer than"):
        serve(load_candidate(("--backend", "reference")), zeros, io.BytesIO())


def test_too_many_lines(multikv, tmp_path):
    (tmp_path / "known").write_text("\n".join(map(str, range(10_001))))
    assert "known: lists more failures than" in multikv("check", "--known", "known").output
    (tmp_path / "g.jsonl").write_text("\r" * (2**22 + 1))
    assert "g.jsonl: has more lines than" in multikv("golden", "check", "g.jsonl").output


def keys(count, value="0"):
    return "{" + ",".join(f'"{number}":{value}' for number in range(count)) + "}"


@pytest.mark.parametrize("value", ["0", '{"}":"\\""}'])
def test_too_many_keys_are_refused_before_any_is_built(value):
    text = keys(4 * limits.MAX_KEYS, value)
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="more keys than the limit"):
            parse_json(text)
        assert tracemalloc.get_traced_memory()[1] < len(text)
    finally:
        tracemalloc.stop()


def test_only_an_objects_own_keys_count():
    assert len(parse_json(keys(limits.MAX_KEYS, '{"a:{":"\\\\","b":"\\":"}'))) == limits.MAX_KEYS
    with pytest.raises(BadInput, match="more keys than the limit"):
        parse_json(keys(limits.MAX_KEYS + 1))


CAPPED = """
import resource, sys
import multikv_cli.golden
from multikv_cli.main import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[1]) << 20),) * 2)
main(["golden", "check", "g.json", "--backend", "reference"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps its memory through /proc")
@pytest.mark.parametrize("spare_mib", [16, 128], ids=["reading", "parsing"])
def test_running_out_of_memory_is_one_error(tmp_path, spare_mib):
    (tmp_path / "g.json").write_text("[" + '["ab"],' * 2_000_000 + "0]")
    command = [sys.executable, "-c", CAPPED, str(spare_mib)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "multikv: g.json: cannot be read: out of memory\n")


def state(**tensor):
    return lambda case: case["topology"]["caches"][2]["tensors"][0].update(tensor)


def cache(number, **fields):
    return lambda case: case["topology"]["caches"][number].update(fields)


def options(**fields):
    return lambda case: case["options"].update(fields)


@pytest.mark.parametrize(
    ("spoil", "field"),
    [
        (lambda case: case["topology"].update(caches=[0] * 50_001), "caches: has 50,001 items"),
        (lambda case: case["topology"].update(name="," * 2**22), "holds more values"),
        (options(**dict.fromkeys(map(str, range(100_000)), 0)), "more keys"),
        (cache(0, name="x" * 1025), "caches[0].name"),
        (cache(0, dim=10**30), "caches[0].dim"),
        (cache(0, block_tokens=2**32 + 1), "caches[0].block_tokens"),
        (cache(1, stride_align=2**40 + 1), "caches[1].stride_align"),
        (cache(2, tensors=[{}] * 65), "caches[2].tensors"),
        (state(shape=[1] * 17), "tensors[0].shape"),
        (options(max_len=2**32 + 1), "options.max_len"),
        (options(draft_tokens=1025), "options.draft_tokens"),
        (options(checkpoint_blocks=1025), "options.checkpoint_blocks"),
    ],
)
def test_every_reader_refuses(multikv, save, small, spoil, field):
    case = {"multikv": 1, "topology": small, "options": dict(OPTIONS)}
    spoil(case)
    save("g.json", case)
    results = [multikv(*command, "g.json") for command in READERS]
    [answer] = answers(case | {"op": "plan"})
    assert {result.exit_code for result in results} == {2}
    for message in [answer["error"]["message"], *(result.output for result in results)]:
        assert re.search(f"{re.escape(field)}.* the limit of", message), message


@pytest.mark.parametrize(
    "flag", ["--max-len=4097m", "--draft-tokens=1025", "--checkpoint-blocks=1e9", "--memory=1e30"]
)
def test_a_flag_past_its_limit(multikv, save, small, flag):
    result = multikv("plan", save("t.json", small), flag)
    assert (result.exit_code, "more than the limit of" in result.output) == (2, True)


def test_a_plan_past_64_bits_is_not_written(multikv, save, small):
    small["caches"], small["groups"] = small["caches"][2:], None
    result = multikv("plan", save("t.json", small), "--json", "--memory=1e18", "--max-len=1m")
    assert (result.exit_code, "past 64 bits" in result.output) == (2, True)


FORK = {"op": "fork", "request": "a", "child": "b"}


def steps(tokens, count=1):
    step = {"op": "step", "chunks": [{"request": "a", "tokens": [1] * tokens}]}
    return [{"op": "admit", "request": "a", "prompt": [1]}, *[step] * count]


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"events": steps(1, 10_000)}, 2, "events: has 10,001 items"),
        ({"events": steps(2**20)}, 2, "events: hold 1,048,577 tokens"),
        ({"events": [*steps(2048, 16), *[FORK] * 100]}, 0, "the blocks of the steps would be"),
        ({"events": steps(32, 9000)}, 0, "the cells in the tables of the steps would be"),
        ({"events": steps(1), "options": OPTIONS | {"memory_bytes": 2**50}}, 0, "store's memory"),
    ],
)
def test_too_much_to_run(multikv, save, small, changes, status, words):
    save("g.json", {"multikv": 1, "topology": small, "options": OPTIONS} | changes)
    result = multikv("golden", "check", "g.json", "--backend", "reference")
    assert (result.exit_code, words in result.output) == (status, True), result.output
    assert multikv("golden", "update", "g.json").exit_code == status


def test_too_much_to_store(multikv, save, small):
    small["caches"][0] |= {"block_tokens": 2**30, "tokens_per_row": 2**30}
    save("g.json", {"multikv": 1, "topology": small, "options": OPTIONS, "events": steps(1)})
    assert "the bytes that the steps write would be" in multikv("golden", "check", "g.json").output


@pytest.mark.parametrize(
    ("events", "words"),
    [
        (steps(4097), "a request's tokens in a store would be 4,097"),
        ([{"op": "admit", "request": "a", "prompt": [256]}], "events: hold the token 256"),
    ],
)
def test_too_much_for_a_miniature(multikv, save, events, words):
    case = json.loads((FOLDER / "glm-miniature.json").read_text())
    case["options"] |= {"max_len": 8192, "memory_bytes": 2**30}
    save("g.json", case | {"events": events, "expect": {"forward": [[]] * len(events)}})
    assert words in multikv("golden", "check", "g.json").output


def test_too_much_to_serve(small):
    [planned] = answers({"op": "plan", "topology": small, "options": OPTIONS})
    opened = {"topology": small, "plan": planned["result"], "options": OPTIONS}
    ragged = [[0] * 5000, *[[]] * 5000]
    *_, attach, step = answers(
        opened | {"op": "index"},
        opened | {"op": "allocator"},
        {"op": "attach", "tables": [ragged]},
        steps(2**21)[1],
    )
    assert "at most 16,777,216 cells" in attach["error"]["message"]
    assert "the slots of the steps would be" in step["error"]["message"]
