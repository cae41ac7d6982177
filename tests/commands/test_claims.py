"""`multikv claims`, and the two other commands that a C++ project uses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from multikv_reference import ReferenceBackend

ROOT = Path(__file__).parents[2]
MARK = "multikv" + ":"
INDEXER = "model.layers.3.self_attn.indexer.k_cache"


class PagedOnly:
    """It leaves the states out of `num_groups`."""

    name, layouts, limits = "paged-only", ("block",), ("no_num_paged", "no_ring")

    def index(self, topology, plan):
        index = ReferenceBackend().index(topology, plan)
        index.num_groups = index.num_paged_groups
        return index


@pytest.fixture
def claims(multikv, tmp_path):
    def run(text, *options, name="cache.h"):
        (tmp_path / name).write_text(text.replace("@", MARK))
        result = multikv("claims", name, *options)
        return result.exit_code, result.output

    return run


def test_a_stale_claim_gives_its_line_and_both_values(claims):
    assert claims("// @ qwen-deep size == 60\n\n// @ qwen-deep num_groups == 2\n") == (
        1,
        "cache.h:3: qwen-deep num_groups: claimed 2, but reference gives 3\n"
        "claims: 1 true, 1 stale\n",
    )


@pytest.mark.parametrize(
    ("value", "number"),
    [
        *(("size", 5), ("num_paged", 2), ("num_recurrent", 3), ("num_groups", 3)),
        *(("num_paged_groups", 2), ("num_published_groups", 3)),
        *((f"flat({INDEXER})", 4), (f"slot({INDEXER})", 1), (f"group( {INDEXER} )", 2)),
        ("slot(model.layers.2.linear_attn)", 2),
        ("--policy vllm --layout block num_groups", 5),
        ("--pipeline-parallel-size 2 --stage 1 size", 3),
    ],
)
def test_each_value(claims, value, number):
    assert claims(f"// @ glm-miniature {value} == {number}")[0] == 0
    assert claims(f"// @ glm-miniature {value} == {number + 1}")[0] == 1


@pytest.mark.parametrize(
    "line",
    [
        "int n = 3;  /* @ qwen-deep num_groups==N */",
        "#@qwen-deep\tnum_groups == N",
        " * Three groups (@ qwen-deep num_groups == N), with the states.",
        "<!-- @ qwen-deep num_groups == N-->",
        "| `@ qwen-deep num_groups == N` | a table |",
        "-- MultiKV " + ": qwen-deep num_groups == N.",
        "// @ qwen-deep size == 60, num_paged == 24 and num_groups == N",
        "// @ glm-deep size == 56; @ qwen-deep num_groups == N",
    ],
)
def test_a_claim_is_found_however_it_stands(claims, line):
    assert claims(line.replace("N", "3"))[0] == 0
    status, output = claims(line.replace("N", "2"))
    assert (status, "num_groups: claimed 2" in output) == (1, True)


@pytest.mark.parametrize(
    ("claim", "words"),
    [
        ("// @ qwen-deep has three groups", "is no claim"),
        ("// @ qwn-deep groups 3", "is no claim"),
        ("See @ qwen-deep size = 60", "is no claim"),
        ("// @ qwen-deep num_groups == 3.5", "is no claim"),
        ("// @ qwen-deep num_groups == 3 + 1", "is no claim"),
        ("// @ qwen-deep num_groups == 3 but size == 1", "is no claim"),
        ("// @ qwen-deep num_groups == 3, num_paged = 1", "is no claim"),
        ("// @ qwen-deep num_groups != 2", "is no claim"),
        ("// Three groups. @\n// qwen-deep num_groups == 2", "keep it on one"),
        ("// @ qwen-deep size == 60,\n// num_groups == 2", "keep it on one"),
        ("// @ num_groups == 3", "is no claim"),
        ("// @ 'qwen-deep num_groups == 3", "is no claim"),
        ("// @ qwen-deep num_group == 3", "did you mean 'num_groups'"),
        ("// @ qwen-deep slot == 3", "slot(NAME)"),
        ("// @ qwen-dep num_groups == 3", "did you mean 'qwen-deep'"),
        (f"// @ qwen-deep slot({INDEXER[:-1]}) == 1", f"did you mean '{INDEXER}'"),
        ("// @ qwen-deep --polcy vllm num_groups == 3", "--polcy"),
        ("// @ qwen-deep --tp 2 num_groups == 3", "--tp: applies to a config"),
        ("// @ qwen-deep --memory 9 num_groups == 3", "has no plan: out_of_memory"),
        ("// @ qwen-deep --policy optimal num_groups == 3", "reference cannot answer"),
        ("// @ cache.h num_groups == 3", "cache.h: is not JSON"),
    ],
)
def test_a_malformed_claim_is_an_error_with_its_line(claims, claim, words):
    status, output = claims(f"// @ qwen-deep size == 60\n{claim}\n")
    assert status == 2
    assert output.startswith("cache.h:2: ")
    assert words in output


def test_other_uses_of_the_name_are_no_claims_and_no_claim_fails(claims):
    text = "# @ a heading\n// @:Index x == y\n@ 1\n@ plan.json: num_blocks: is missing\n"
    assert claims(text, name="page.md") == (1, "no claim was found in page.md\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_file_however_it_was_saved(multikv, tmp_path, encoding, end):
    text = f"// café\f{end}// {MARK} qwen-deep num_groups == 2{end}"
    (tmp_path / "a.h").write_bytes(text.encode(encoding))
    assert multikv("claims", "a.h").output.startswith("a.h:2: ")


def test_a_subject_file_is_beside_the_claim(multikv, save, small, tmp_path):
    save("my models/small.json", small)
    config = {"model_type": "llama", "num_hidden_layers": 3, "num_attention_heads": 4}
    save("my models/config.json", config | {"hidden_size": 64, "max_position_embeddings": 99})
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.rs").write_text(
        f"// {MARK} '../my models/small.json' flat(s) == 2\n"
        f"// {MARK} '../my models' --tp 2 size == 3\n"
    )
    assert multikv("claims", "src").output == "claims: 2 true, 0 stale\n"


def test_a_folder_is_walked_less_what_git_ignores(multikv, tmp_path):
    for name in ("src/deep/a.h", "build/b.h", "weights.bin"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        binary = "\0\0\0\0\0\0\0\0\n" * (name == "weights.bin")
        (tmp_path / name).write_text(f"{binary}// {MARK} glm-deep size == 56")
    assert "2 true" in multikv("claims", ".", "src").output
    (tmp_path / ".gitignore").write_text("build\n")
    subprocess.run(["git", "init", "-q"], check=True)
    assert "1 true" in multikv("claims", ".").output
    assert "2 true" in multikv("claims", ".", "build").output
    assert multikv("claims", "absent").exit_code == 2


def test_a_backend_s_own_answer_is_the_truth(claims):
    backend = "--backend", f"{__name__}:PagedOnly"
    assert claims("// @ qwen-deep num_groups == 2", *backend)[0] == 0
    assert "but paged-only gives 2" in claims("// @ qwen-deep num_groups == 3", *backend)[1]
    for unanswered in ("qwen-deep num_paged == 24", "qwen-ring size == 6"):
        assert claims(f"// @ {unanswered}", *backend)[0] == 2
    assert claims("// @ qwen-deep size == 60", "--backend", "reference:scheduler")[0] == 2


def test_the_three_commands_need_no_torch_and_vectors_have_every_default(tmp_path):
    script = f"""
import sys
sys.modules |= dict.fromkeys(["torch", "numba", "triton", "transformers"])
from multikv_cli.main import main
for words in (["kit"], ["claims", {str(ROOT / "examples")!r}], ["vectors", "vectors.jsonl"]):
    assert not main(words, standalone_mode=False)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.decode().splitlines()[0], "multikv-config.cmake").is_file()
    lines = (tmp_path / "vectors.jsonl").read_text().splitlines()
    vectors = {each["name"]: each for each in map(json.loads, lines)}
    assert len(vectors) == len(lines)
    deep = vectors["qwen-deep/published-block"]
    assert (deep["index"]["num_groups"], deep["options"]["step_tokens"]) == (3, 2048)
    assert deep["topology"]["caches"][0]["draft"] is False
    assert deep["outside"] == ["equal_blocks", "no_alignment", "no_state"]
