"""Building a llama.cpp's library, and our shim, outside its source folder."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from multikv_conformance.files import write_atomically
from multikv_conformance.machine import MachineError, blame_machine
from multikv_contract import BadInput

SOURCE_VARIABLE, CACHE_VARIABLE = "LLAMA_CPP", "LLAMA_CPP_CACHE"
_CHECKOUT_FILES = ("CMakeLists.txt", "include/llama.h", "ggml/include/ggml.h")
_OUR_FILES = ("CMakeLists.txt", "shim.cpp")
_NAME_CLASH = re.compile(r"error: .*(redefinition|redeclar|ambiguous|ambiguating|conflicting)")
_ERROR = re.compile(r"(?:error: |undefined reference).*|CMake Error.*(?:\n+  .*)*")


def find_source() -> Path:
    """The checkout that the environment names."""
    if not (named := os.environ.get(SOURCE_VARIABLE)):
        cause = "is not set: name a checkout of llama.cpp, or run `nox -s llama_cpp`"
        raise BadInput(cause, SOURCE_VARIABLE)
    return Path(named).resolve()


def cache_folder() -> Path:
    """Where builds and converted models are kept."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = Path(os.environ.get(CACHE_VARIABLE) or caches / "multikv" / "llama_cpp")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"cannot hold llama.cpp's build: {error.strerror}; set {CACHE_VARIABLE}"
        raise MachineError(cause, file=str(folder)) from None
    return folder.resolve()


def require_files(source: Path, *names: str) -> None:
    for name in names:
        if not (source / name).is_file():
            raise BadInput(
                f"is no checkout of llama.cpp that fits: it has no {name}", file=str(source)
            )


def build(source: Path) -> Path:
    """Brings the build of this checkout up to date, and gives the shim's shared library."""
    source = source.resolve()
    require_files(source, *_CHECKOUT_FILES)
    _require_programs()
    folder = cache_folder() / f"build-{hashlib.sha256(bytes(source)).hexdigest()[:12]}"
    with FileLock(folder.with_suffix(".lock")):
        for name in _OUR_FILES:  # copied, so that every installation of ours can share the build
            content = Path(__file__).with_name(name).read_bytes()
            if not (folder / name).exists() or (folder / name).read_bytes() != content:
                write_atomically(folder / name, content)
        _configure(source, folder)
        if failure := _make(source, folder, "fit"):
            raise _refusal(source, folder, "lacks what multikv calls in llama.h", failure)
        failure = _make(source, folder, "shim")
        if _NAME_CLASH.search(failure):  # files that were written to be compiled apart
            _configure(source, folder, "-DTOGETHER=OFF")
            failure = _make(source, folder, "shim")
        if failure:
            raise _refusal(source, folder, "does not compile", failure)
    return folder / "out" / "shim.so"


def _require_programs() -> None:
    for what, names in {
        "CMake": ["cmake"],
        "Ninja or Make": ["ninja", "make"],
        "a C compiler": os.environ.get("CC", "").split()[:1] or ["cc", "gcc", "clang"],
        "a C++ compiler": os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"],
    }.items():
        if not any(map(shutil.which, names)):
            raise MachineError(f"building llama.cpp needs {what}: PATH has no {' or '.join(names)}")


def _configure(source: Path, folder: Path, *options: str) -> None:
    """Every time, since llama.cpp finds its models by a glob."""
    if shutil.which("ninja") and not (folder / "out" / "CMakeCache.txt").exists():
        options = (*options, "-GNinja")
    if failure := _cmake(source, folder, "-S.", "-Bout", f"-DLLAMA_CPP={source}", *options):
        raise _refusal(source, folder, "cannot be configured by CMake", failure)


def _make(source: Path, folder: Path, target: str) -> str:
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(os.cpu_count() or 1, 8))
    return _cmake(source, folder, "--build", "out", "--target", target, "--parallel", jobs)


def _cmake(source: Path, folder: Path, *arguments: str) -> str:
    """What CMake printed if it failed, and otherwise nothing."""
    # A commit of a repository around the source would get into the build, and make it stale.
    env = os.environ | {"GIT_CEILING_DIRECTORIES": str(source.parent), "LC_ALL": "C"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        cmake = subprocess.Popen(["cmake", *arguments], cwd=folder, env=env, stdout=log, stderr=log)
        while cmake.poll() is None:  # the suite would take one long wait for a hang
            with suppress(subprocess.TimeoutExpired):
                cmake.wait(1)
        log.seek(0)
        return f"{log.read()}\nCMake exited with {cmake.returncode}" if cmake.returncode else ""


def _refusal(source: Path, folder: Path, what: str, output: str) -> BadInput:
    log = folder / "failure.log"
    write_atomically(log, output)
    errors = dict.fromkeys(" ".join(error.split()) for error in _ERROR.findall(output))
    said = "; ".join(list(errors)[:3]) or output.splitlines()[-1]
    blame_machine(said)
    return BadInput(f"{what}: {said}. The rest is in {log}", file=str(source))
