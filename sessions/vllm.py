"""The sessions that run vLLM."""

import argparse
import re
from pathlib import Path

import nox

from sessions.environment import install_apart, python

VLLM = "0.35.0"
VLLM_IMPORTS = (
    *("aiohttp", "apache-tvm-ffi", "blake3", "cachetools", "cbor2", "cloudpickle", "llguidance"),
    *("msgspec", "pillow", "prometheus_client", "psutil", "py-cpuinfo", "pybase64", "pyzmq"),
    *("einops", "requests", "uvloop"),
)
OLDER_VLLM_IMPORTS = ("fastapi", "openai", "openai-harmony", "partial-json-parser")


def install_vllm(session: nox.Session, which: str = VLLM) -> list[Path]:
    """The folders to import a release or a checkout from.

    vLLM and xgrammar would each bring a torch of their own.
    """
    if re.fullmatch(r"\d+\.\d+\.\d\w*", which):
        name = "vllm/release" if which == VLLM else f"vllm/release-{which}"
        source = install_apart(session, name, "--no-deps", "--only-binary=vllm", f"vllm=={which}")
    else:
        source = Path(session.invoked_from, which).resolve()
        if not (source / "vllm" / "__init__.py").is_file():
            session.error(f"{source} is no checkout of vLLM: it has no vllm/__init__.py")
    return [
        source,
        install_apart(session, "vllm/xgrammar", "--no-deps", "xgrammar"),
        install_apart(session, "vllm/imports", *VLLM_IMPORTS),
        *([] if which == VLLM else [install_apart(session, "vllm/older", *OLDER_VLLM_IMPORTS)]),
    ]


@nox.session
def vllm(session: nox.Session) -> None:
    """Judge vLLM's release, or `-- VERSION` or `-- CHECKOUT`. The rest goes to `multikv check`."""
    arguments = list(session.posargs)
    which = arguments.pop(0) if arguments and not arguments[0].startswith("-") else VLLM
    imports = install_vllm(session, which)
    check = ["-m", "multikv_cli", "check", "--backend", "vllm", *arguments]
    python(session, *check, imports=imports)

    shared = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for option in ("--judge", "--seed", "--failures"):
        shared.add_argument(option)
    given = vars(shared.parse_known_args(arguments)[0])
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    python(session, "-m", "multikv_conformance.backends.vllm", *options, imports=imports)


@nox.session
def vllm_long(session: nox.Session) -> None:
    """Run a million steps of generated workloads through vLLM's scheduler."""
    soak = ["multikv_conformance.runner.soak", "--backend", "vllm", "--steps", "1000000"]
    python(session, "-m", *soak, *session.posargs, imports=install_vllm(session))
