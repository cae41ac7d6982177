"""Files and flags as people save and type them, through the real commands."""

import json
import os
import re
import shlex
import threading

import pytest
from hypothesis import given, settings, strategies

from multikv_conformance.golden.shipped import FOLDER
from multikv_contract import BadInput
from multikv_contract.errors import suggestion
from multikv_contract.json_text import parse_json
from multikv_contract.quantities import NUMBER, SIZE, TOKENS

quick = settings(max_examples=60)
OPTIONS = {"policy": "vllm", "layout": "block", "memory_bytes": 40 * 2**30, "max_len": 131072}
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 16,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "max_position_embeddings": 131072,
}
SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "crlf and blank lines": lambda text: f"\n\n{text}\n \n".replace("\n", "\r\n").encode(),
}
TYPED = [
    ("bfloat16", "bf16"),
    ("bfloat16", "BF16"),
    ("bfloat16", "torch.bfloat16"),
    (": 16", ": 16.0"),
    (": 16", ': "16"'),
    ('"dtype"', '"page_bytes": null, "dtype"'),
]


@pytest.fixture
def case(small):
    return {"multikv": 1, "topology": small, "options": OPTIONS}


@pytest.fixture
def plan(multikv, tmp_path):
    def plan(content, *flags):
        (tmp_path / "my model.json").write_bytes(content)
        result = multikv("plan", "my model.json", "--json", *flags)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return plan


@pytest.mark.parametrize("kind", ["topology", "case", "config"])
def test_a_file_plans_the_same_however_it_was_saved_or_typed(plan, small, case, kind):
    text = json.dumps({"topology": small, "case": case, "config": LLAMA}[kind], indent=1)
    variants = [resave(text) for resave in SAVED.values()]
    variants += [text.replace(*change).encode() for change in TYPED]
    assert text.encode() not in variants
    assert [plan(variant) for variant in variants] == [plan(text.encode())] * len(variants)


@pytest.mark.parametrize("resave", SAVED.values(), ids=SAVED)
def test_lines_however_they_were_saved(multikv, tmp_path, case, resave):
    from multikv_conformance.suite.known import read_known_failures

    (tmp_path / "g.jsonl").write_bytes(resave(f"{json.dumps(case)}\n\n{json.dumps(case)}"))
    assert "2 passed" in multikv("golden", "check", "g.jsonl").output
    assert "2 updated" in multikv("golden", "update", "g.jsonl").output
    assert "2 unchanged" in multikv("golden", "update", "g.jsonl").output
    (tmp_path / "known").write_bytes(resave("# ours\nglm-ring/store # not ported"))
    assert read_known_failures(tmp_path / "known") == {"glm-ring/store": "not ported"}


@pytest.mark.parametrize(
    ("typed", "meant"), [("40GiB", 40 * 2**30), ("40 gib", 40 * 2**30), ("40GB", 40 * 10**9)]
)
def test_quantities_in_flags_and_cases(plan, small, case, typed, meant):
    flags = ["--memory", typed, "--max-len", "128k", "--draft-tokens", "2.0"]
    case["options"] = OPTIONS | {"memory_bytes": typed, "max_len": "128k", "draft_tokens": 2.0}
    for planned in plan(json.dumps(small).encode(), *flags), plan(json.dumps(case).encode()):
        options = planned["options"]
        assert (options["memory_bytes"], options["max_len"]) == (meant, 131072)
        assert options["draft_tokens"] == 2


def test_a_config_with_a_text_config_and_infinity(plan):
    text = LLAMA | {"max_position_embeddings": "128k", "time_step_limit": [0, float("inf")]}
    nested = plan(json.dumps({"text_config": text}).encode(), "--kv-dtype", "torch.bfloat16")
    flat = plan(json.dumps(LLAMA).encode())
    assert nested["expect"]["plan"]["capacity_tokens"] == flat["expect"]["plan"]["capacity_tokens"]


def test_a_model_is_named_by_its_folder_though_its_config_is_a_link(multikv, tmp_path, save):
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model" / "config.json").symlink_to(save("blobs/0a1b", LLAMA))
    assert json.loads(multikv("topology", "my model").output)["name"] == "my model"


@pytest.mark.parametrize(
    ("command", "lines", "words"),
    [
        (["plan"], 1, "3 caches in 2 groups"),
        (["golden", "check"], 2, "2 passed"),
        (["golden", "update"], 1, "pipe: is a pipe or a device, so it cannot be rewritten"),
    ],
)
def test_a_pipe(multikv, tmp_path, case, command, lines, words):
    os.mkfifo(tmp_path / "pipe")
    text = f"{json.dumps(case)}\n" * lines
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[text], daemon=True).start()
    assert words in multikv(*command, "pipe").output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "."], "config.json: cannot be read: No such file"),
        (["golden", "check", "."], ".: holds no .json or .jsonl file"),
        (["check", "--known", "."], ".: cannot be read: Is a directory"),
    ],
)
def test_a_folder_for_a_file(multikv, words, message):
    result = multikv(*words)
    assert (result.exit_code, result.output.startswith(f"multikv: {message}")) == (2, True)


@pytest.mark.parametrize("name", ["my cases/it's one.json", "-one.json"])
def test_the_again_line_can_be_pasted(multikv, save, case, name):
    save(name, case | {"expect": {"index": {"size": 4}}})
    first = multikv("golden", "check", "--", name)
    again = shlex.split(first.output.partition("again: multikv")[2].splitlines()[0])
    assert "size: expected 4, got 3" in multikv(*again).output


def test_an_engine_whose_path_has_spaces(multikv, tmp_path, save, case):
    (tmp_path / "my engine").write_text("#!/bin/sh\nexit 7\n")
    (tmp_path / "my engine").chmod(0o755)
    check = ["golden", "check", save("g.json", case), "--exec"]
    assert "as in './my engine'" in multikv(*check, "./my engine --fast").output
    assert "exited with status 7" in multikv(*check, "'./my engine' --fast").output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"topology"', '"topolgy"'), "topolgy: is not a field here; did you mean 'topology'?"),
        (('"multikv"', '"multkv"'), "multkv: is not a field here; did you mean 'multikv'?"),
        (('"kind"', '"Kind"'), "caches[0].Kind: is not a field here; did you mean 'kind'?"),
        (('"max_len"', '"max-len"'), "max-len: is not a field here; did you mean 'max_len'?"),
        (('"kv"', '"KV"'), "not 'KV'; did you mean 'kv'?"),
        (('"vllm"', '"vlm"'), "not 'vlm'; did you mean 'vllm'?"),
        (('"other": "a"', '"other": "aa"'), "which is no cache; did you mean 'a'?"),
        (('"caches": ["b"]', '"caches": ["bb"]'), "caches: 'bb' is no cache; did you mean 'b'?"),
        (('{"name": "s"}', '{"name": "S"}'), "name: 'S' is no cache; did you mean 's'?"),
        (("42949672960", '"40G"'), "memory_bytes: '40G' is ambiguous: write GiB or GB"),
        (("131072", "Infinity"), "max_len: must be a whole number, not inf"),
        (("{", "```json\n{"), "it stands in a Markdown fence"),
        (("131072", "131072,"), "a comma follows the last item"),
        (("131072", "131072 // tokens"), "JSON has no comments"),
        (('"vllm"', "'vllm'"), 'JSON quotes with "'),
    ],
)
def test_a_slip_is_named(multikv, tmp_path, small, case, change, message):
    small["borrows"] = {"other": "a"}
    case["expect"] = {
        "plan": {"groups": [{"caches": ["b"]}]},
        "index": {"entries": [{"name": "s"}]},
    }
    (tmp_path / "g.json").write_text(json.dumps(case).replace(*change, 1))
    for command in (["plan"], ["golden", "check"]):
        result = multikv(*command, "g.json")
        assert (result.exit_code, message in result.output) == (2, True), result.output


def test_a_case_over_several_lines_is_no_jsonl(multikv, tmp_path, case):
    (tmp_path / "g.jsonl").write_text(json.dumps([case], indent=1))
    assert "one whole case on each line" in multikv("golden", "check", "g.jsonl").output


def test_a_topology_that_is_not_its_miniatures(multikv, tmp_path):
    text = (FOLDER / "glm-miniature.json").read_text()
    (tmp_path / "g.json").write_text(text.replace('"shape": [', '"shape": [1, ', 1))
    result = multikv("golden", "update", "g.json")
    assert result.exit_code == 2
    assert re.search(r"shape\[0\] of '.*' is 1, and the miniature's is \d+", result.output)


def test_the_nearest_of_very_many_names():
    names = [f"model.layers.{layer}.self_attn.attn" for layer in range(5000)]
    assert repr(names[4321]) in suggestion("model.layers.4321.self_atn.attn", names)


@quick
@given(strategies.integers(0, 2**40), strategies.sampled_from(["{}", " {:,} ", "{:_}", "{}.0"]))
def test_a_number_is_read_exactly(number, form):
    text = form.format(number)
    assert (NUMBER.read(text), TOKENS.read(f"{text}K")) == (number, number * 1024)
    assert (SIZE.read(f"{text}TiB"), SIZE.read(f"{text}tb")) == (number << 40, number * 10**12)


values = strategies.recursive(
    strategies.integers() | strategies.text() | strategies.booleans(),
    lambda inner: strategies.lists(inner) | strategies.dictionaries(strategies.text(), inner),
    max_leaves=10,
)


@quick
@given(values)
def test_what_we_write_is_read_back(value):
    from multikv_conformance.files import json_text

    assert parse_json(json_text(value)) == value


@quick
@given(strategies.text(), values)
def test_a_repeated_key_is_refused(key, value):
    with pytest.raises(BadInput, match="appears twice"):
        parse_json(f"[{{{json.dumps(key)}: {json.dumps(value)}, {json.dumps(key)}: null}}]")
