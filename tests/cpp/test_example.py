"""examples/kit passes its own ctest, and fails once a bug is planted in it."""

import os
import re
import shutil

import pytest
from toolchain import ROOT, WARNINGS, compile_cpp, multikv, run

EXAMPLE = ROOT / "examples/kit"
CASES = ("*-deep/index/*", "glm-miniature/*/*-published-block", "qwen-ring/allocate/workloads-0")
# Each is an expression of the engine's, and what takes its place while BUG names it.
BUGS = {
    "states-uncounted": (
        "groups.insert(cache.group)",
        "groups.insert(cache.slot.index() ? *groups.insert(caches_[paged_[{}]].group).first"
        " : cache.group)",
    ),
    "flat-as-slot": (
        "paged_.push_back(flat)",
        "(paged_.push_back(flat), multikv::PagedSlot(flat.value()))",
    ),
    "unsalted-key": (
        "{group, request.salt, slice(request.tokens, 0, length)}",
        "Key{group, std::nullopt, slice(request.tokens, 0, length)}",
    ),
    "snapshot-updated-in-place": ("hit > 0 && fits", "false"),
    "abort-leaks": (
        'finish(*found, "aborted")',
        'log_(trace::End{found->name, "aborted"})',
    ),
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Built outside the checkout, where the kit's headers get the warnings too."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("build")
    shutil.copytree(EXAMPLE, source, dirs_exist_ok=True)
    options = ["--workers=0", *(f"--case={case}" for case in CASES)]
    settings = {
        "multikv_DIR": multikv("kit").strip(),
        "CMAKE_CXX_FLAGS": " ".join(WARNINGS),
        "CMAKE_NO_SYSTEM_FROM_IMPORTED": "ON",
        "CHECK_OPTIONS": ";".join(options),
    }
    run("cmake", "-S", source, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", folder)
    return folder


@pytest.fixture(scope="module")
def planted(build):
    """The example's two programs, with each bug behind a switch. Only the engine is rebuilt."""
    text = "".join((EXAMPLE / name).read_text() for name in ("cache_index.cpp", "scheduler.cpp"))
    for name, (right, wrong) in BUGS.items():
        assert text.count(right) == 1, name
        typed = f"Key{right}" if right.startswith("{") else right
        text = text.replace(right, f'(planted("{name}") ? {wrong} : {typed})')
    switch = 'bool planted(std::string name) { return name == std::getenv("BUG"); }'
    folder = build / "planted"
    folder.mkdir()
    (folder / "engine.cpp").write_text(f"#include <string>\n{switch}\n{text}")
    compile_cpp(f"-I{EXAMPLE}", "-c", "engine.cpp", cwd=folder)
    for program in ("check", "demo"):
        (glue,) = build.glob(f"CMakeFiles/**/{program}.cpp.o")
        compile_cpp(glue, "engine.o", "-o", program, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def ctest(build):
    return run("ctest", "--verbose", cwd=build)


@pytest.fixture
def vectors(build, ctest):
    return build / "vectors.jsonl"


def test_ctest_passes(ctest):
    assert "0 tests failed out of 6" in ctest
    assert re.search(r"seen: .* hits, .* evictions, .* copies, .* preemptions, .* aborts", ctest)


@pytest.mark.parametrize(
    ("bug", "failure"),
    [
        ("none", "0 failed, 0 skipped"),
        ("states-uncounted", "glm-miniature/published-block · index · counts\n  num_groups: exp"),
        ("flat-as-slot", "indexer.k_cache\n  entries[4].slot: expected 1, got 4"),
    ],
)
def test_the_vectors_catch_it_with_no_python(planted, vectors, bug, failure):
    assert failure in run(planted / "check", vectors, status=int(bug != "none"), env={"BUG": bug})


def test_a_claim_catches_the_engine_itself(planted):
    env = os.environ | {"BUG": "states-uncounted"}
    output = multikv("claims", EXAMPLE, "--exec", planted / "check", status=1, env=env)
    assert "qwen-deep num_groups: claimed 3, but small-engine gives 2" in output


def test_the_audit_catches_it_in_the_log(planted, tmp_path):
    run(planted / "demo", tmp_path / "log", env={"BUG": "snapshot-updated-in-place"})
    assert "group 1 (state)" in multikv("audit", tmp_path / "log", status=1)


@pytest.mark.parametrize(
    ("bug", "failure"),
    [("unsalted-key", "under another identity"), ("abort-leaks", "free blocks of pool")],
)
def test_the_suite_catches_it(planted, tmp_path, bug, failure):
    check = ["check", "--workers=0", f"--case={CASES[-1]}", "--exec", planted / "check"]
    env = os.environ | {"BUG": bug}
    assert failure in multikv(*check, status=1, cwd=tmp_path, env=env)


def test_a_log_that_cannot_be_written_is_an_error(build, tmp_path):
    assert "absent/log: cannot be written" in run(build / "demo", tmp_path / "absent/log", status=1)
