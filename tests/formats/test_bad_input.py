"""Bad input gets one line that names the file, the field and the cause, and exit status 2."""

import json

import pytest


def cache(number, **fields):
    return lambda topology: topology["caches"][number].update(fields)


def top(**fields):
    return lambda topology: topology.update(fields)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cache(1, name="a"), "caches[1].name: 'a' is also the name of caches[0]"),
        (top(groups=[["a", "b"], ["s", "a"]]), "groups[1][1]: 'a' is already in group 0"),
        (top(groups=[["a"], ["s"]]), "groups: 'b' is in no group"),
        (top(groups=[["a", "b", "s"], []]), "groups[1]: is empty"),
        (top(groups=[["a", "b"], ["ss"]]), "groups[1][0]: 'ss' is no cache; did you mean 's'?"),
        (top(caches=[]), "caches: is empty"),
        (cache(0, dim=0), "caches[0].dim: must be greater than 0, not 0"),
        (cache(1, heads=-2), "caches[1].heads: must be greater than 0, not -2"),
        (cache(1, value_dim=0), "caches[1].value_dim: must be greater than 0, not 0"),
        (cache(2, block_tokens=0), "caches[2].block_tokens: must be greater than 0, not 0"),
        (
            cache(2, tensors=[{"shape": [4, 0], "dtype": "float32"}]),
            "caches[2].tensors[0].shape[1]: must be greater than 0, not 0",
        ),
        (cache(0, dim=True), "caches[0].dim: must be a number, not true"),
        (cache(0, dim=1.5), "caches[0].dim: must be a whole number, not 1.5"),
        (cache(0, dim="many"), "caches[0].dim: must be a whole number, not 'many'"),
        (cache(0, dim=None), "caches[0].dim: is missing"),
        (cache(0, dim=None, dimm=8), "caches[0].dimm: is not a field here; did you mean 'dim'?"),
        (cache(0, heads=2), "caches[0].heads: is not a field here"),
        (cache(0, kind="mla"), "caches[0].kind: must be one of 'kv', 'latent', 'state', not 'mla'"),
        (cache(0, keep="window"), "caches[0].span: is needed when keep is 'window'"),
        (cache(0, span=4), "caches[0].span: has no meaning when keep is 'all'"),
        (
            cache(0, page_bytes=255),
            "caches[0].page_bytes: is 255, but the page's content is 256 bytes",
        ),
        (cache(0, dim=2**62), "caches[0]: has a page whose size does not fit in 64 bits"),
        (cache(0, name=""), "caches[0].name: is empty"),
        (top(caches=[3]), "caches[0]: must be a JSON object, not 3"),
        (top(borrows={"c": "d"}), "borrows: 'c' borrows 'd', which is no cache"),
        (top(multikv=2), "multikv: format version 2 is newer than this release, which reads 1"),
        (top(multikv=None), "multikv: is missing; it gives the format version, 1"),
    ],
)
def test_a_bad_topology(multikv, save, small, spoil, message):
    spoil(small)
    save("t.json", small)
    result = multikv("plan", "t.json")
    assert (result.exit_code, result.output) == (2, f"multikv: t.json: {message}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"a": 1,\n}', "is not JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"name": "a", "name": "b"}', "the key 'name' appears twice"),
        (b'{"name": "caf\xe9"}', "is not UTF-8 text"),
        (b"[" * 100_000, "is nested deeper"),
        (b"[" * 70 + b"]" * 70, "is nested deeper"),
        (b"1" * 5000, "holds a number with too many digits"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("command", [["plan"], ["golden", "check"], ["golden", "update"]])
def test_a_bad_file(multikv, tmp_path, command, content, cause):
    (tmp_path / "t.json").write_bytes(content)
    result = multikv(*command, "t.json")
    assert result.exit_code == 2
    assert result.output.startswith(f"multikv: t.json: {cause}")
    assert result.output.count("\n") == 1
    assert (tmp_path / "t.json").read_bytes() == content


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({}, "expect: is empty, so it checks nothing"),
        ({"plan": {}}, "expect.plan: is empty, so it checks nothing"),
        ({"plans": {"num_blocks": 1}}, "expect.plans: is not a field here; did you mean 'plan'?"),
        ({"index": {"entries": [{"flat": 1}]}}, "expect.index.entries[0].flat: is not a field"),
        ({"plan": {"pages": {"z": {"offset": 0}}}}, "expect.plan.pages: 'z' is no cache"),
        ({"error": "out_of_memory", "index": {"size": 3}}, "expect.error: stands in place"),
        ({"allocate": []}, "expect.allocate: has 0 items for 0 events"),
    ],
)
def test_a_bad_case_is_named_by_its_line(multikv, tmp_path, small, expect, message):
    options = {"policy": "vllm", "layout": "block", "memory_bytes": 2**20, "max_len": 16}
    good = {"multikv": 1, "topology": small, "options": options}
    lines = [json.dumps(good), "", json.dumps(good | {"expect": expect})]
    (tmp_path / "g.jsonl").write_text("\r".join(lines))
    result = multikv("golden", "check", "g.jsonl")
    assert result.exit_code == 2
    assert result.output.startswith(f"multikv: g.jsonl:3: {message}")


def test_a_missing_file_and_an_unknown_backend(multikv, save, small):
    result = multikv("plan", "none.json")
    assert result.exit_code == 2
    assert "none.json: cannot be read" in result.output
    result = multikv("plan", save("t.json", small), "--backend", "optimised")
    assert result.exit_code == 2
    assert "did you mean 'optimized'?" in result.output


@pytest.mark.parametrize("backend", ["reference", "optimized"])
def test_a_group_that_cannot_share_a_table_is_refused(multikv, save, small, backend):
    small["caches"][1]["block_tokens"] = 8
    result = multikv("plan", save("t.json", small), "--backend", backend)
    assert result.exit_code == 1
    for word in ("incompatible_pages", "group 0", "'a'", "'b'", "cannot share a table", "8"):
        assert word in result.output
