"""The sessions that run SGLang."""

import re
from pathlib import Path

import nox

from sessions.environment import install_apart, python

SGLANG = "1.0.1"
SGLANG_IMPORTS = (
    *("blake3", "dill", "einops", "meteorjson", "msgspec", "orjson", "pillow", "psutil"),
    *("pybase64", "pyzmq", "requests", "xxhash"),
)


def install_sglang(session: nox.Session, which: str = SGLANG) -> list[Path]:
    """The folders to import a release or a checkout from. It would bring a torch of its own."""
    if re.fullmatch(r"\d+\.\d+\.\d[\w.]*", which):
        name = "sglang/release" if which == SGLANG else f"sglang/release-{which}"
        wheel = ("--no-deps", "--only-binary=sglang", f"sglang=={which}")
        source = install_apart(session, name, *wheel)
    else:
        checkout = Path(session.invoked_from, which).resolve()
        source = checkout / "python" if (checkout / "python").is_dir() else checkout
        if not (source / "sglang" / "__init__.py").is_file():
            session.error(f"{checkout} is no checkout of SGLang: no python/sglang/__init__.py")
    return [source, install_apart(session, "sglang/imports", *SGLANG_IMPORTS)]


@nox.session
def sglang(session: nox.Session) -> None:
    """Judge SGLang's release, or `-- VERSION` or `-- CHECKOUT`. The rest goes to the check."""
    arguments = list(session.posargs)
    which = arguments.pop(0) if arguments and not arguments[0].startswith("-") else SGLANG
    imports = install_sglang(session, which)
    python(
        session, "-m", "multikv_cli", "check", "--backend", "sglang", *arguments, imports=imports
    )


@nox.session
def sglang_long(session: nox.Session) -> None:
    """Run 100,000 steps of generated workloads through SGLang's scheduler."""
    soak = ["multikv_conformance.runner.soak", "--backend", "sglang", "--steps", "100000"]
    python(session, "-m", *soak, *session.posargs, imports=install_sglang(session))
