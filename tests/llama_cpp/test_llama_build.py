"""Building and converting, and what a checkout that does not fit is told."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from multikv_conformance.backends.llama_cpp.build import build, find_source
from multikv_conformance.backends.llama_cpp.convert import convert
from multikv_contract import BadInput, Unsupported


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def empty(tmp_path, monkeypatch):
    """A checkout of empty files."""
    monkeypatch.setenv("LLAMA_CPP_CACHE", str(tmp_path / "cache"))
    source = tmp_path / "a checkout"
    write(source, dict.fromkeys(["CMakeLists.txt", "include/llama.h", "ggml/include/ggml.h"], ""))
    return source


@pytest.fixture
def hollow(empty, llama_source):
    """The real headers, over a library with nothing in it."""
    for folder in ("include", "ggml/include"):
        shutil.copytree(llama_source / folder, empty / folder, dirs_exist_ok=True)
    files = {
        "CMakeLists.txt": "add_subdirectory(ggml)\nadd_subdirectory(src)",
        "ggml/CMakeLists.txt": "add_library(ggml-cpu INTERFACE)",
        "src/CMakeLists.txt": "add_library(llama a.cpp b.cpp)",
        "src/a.cpp": "namespace { int same; }",
        "src/b.cpp": "",
    }
    write(empty, files)
    return empty


def test_no_checkout_is_named(monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    with pytest.raises(BadInput, match="LLAMA_CPP: is not set"):
        find_source()


def test_a_folder_that_is_no_checkout(empty):
    (empty / "include/llama.h").unlink()
    with pytest.raises(BadInput, match=r"a checkout: .* has no include/llama\.h"):
        build(empty)
    with pytest.raises(BadInput, match=r"has no conversion/__init__\.py"):
        convert(empty, "glm-checkpoint")


@pytest.mark.parametrize(("missing", "said"), [("cmake", "CMake"), ("c++", r"a C\+\+ compiler")])
def test_a_missing_program_is_named(empty, tmp_path, monkeypatch, missing, said):
    for name in {"cmake", "make", "cc", "c++"} - {missing}:
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(BadInput, match=f"needs {said}"):
        build(empty)


def test_a_header_that_the_shim_does_not_fit(hollow):
    header = hollow / "include/llama.h"
    header.write_text(header.read_text().replace("n_rs_seq;", "n_snapshots;"))
    with pytest.raises(BadInput, match=r"lacks what multikv calls in llama\.h: .*n_rs_seq"):
        build(hollow)


def test_a_build_follows_edits_and_leaves_the_checkout_alone(hollow):
    def stamps(folder, pattern):
        return {path: path.stat().st_mtime_ns for path in folder.rglob(pattern)}

    before = stamps(hollow, "*")
    with ThreadPoolExecutor(2) as pool:
        (shim,) = set(pool.map(build, [hollow] * 2))
    built = stamps(shim.parent, "*.so")
    assert (build(hollow), stamps(shim.parent, "*.so")) == (shim, built)
    assert stamps(hollow, "*") == before

    write(hollow, {"src/b.cpp": "int b = nowhere;"})
    with pytest.raises(BadInput, match=r"does not compile: .*nowhere"):
        build(hollow)
    write(hollow, {"src/b.cpp": 'namespace { int same; }\nconst char *b = "an edit";'})
    assert b"an edit" in next(build(hollow).parent.rglob("libllama.*")).read_bytes()


def test_a_family_that_the_converter_lacks(empty, llama_source):
    for folder in ("conversion", "gguf-py/gguf"):
        shutil.copytree(llama_source / folder, empty / folder)
    table = empty / "conversion/__init__.py"
    table.write_text(table.read_text().replace('"Glm5NextForConditionalGeneration"', '"Other"'))
    before = set(empty.rglob("*"))
    with pytest.raises(Unsupported, match="does not know Glm5NextForConditionalGeneration"):
        convert(empty, "glm-checkpoint")
    assert convert(empty, "qwen-checkpoint").read_bytes().startswith(b"GGUF")
    assert set(empty.rglob("*")) == before
