"""The sessions that put an engine's fixed bugs back."""

import nox

from sessions.environment import python
from sessions.llama_cpp import fetch_llama_cpp, use_llama_cpp
from sessions.sglang import install_sglang
from sessions.vllm import install_vllm


@nox.session
def vllm_bugs(session: nox.Session) -> None:
    """Put fixed bugs back into a copy of vLLM, or `-- NUMBER...`, and see which are caught."""
    release, *imports = install_vllm(session)
    python(session, "-m", "real_bugs", "vllm", str(release), *session.posargs, imports=imports)


@nox.session
def llama_cpp_bugs(session: nox.Session) -> None:
    """Put fixed bugs back into a copy of llama.cpp, or `-- NUMBER...`, and see which are caught."""
    release = fetch_llama_cpp(session)
    use_llama_cpp(session, release)
    python(session, "-m", "real_bugs", "llama_cpp", str(release), *session.posargs)


@nox.session
def sglang_bugs(session: nox.Session) -> None:
    """Put fixed bugs back into a copy of SGLang, or `-- NUMBER...`, and see which are caught."""
    release, *imports = install_sglang(session)
    python(session, "-m", "real_bugs", "sglang", str(release), *session.posargs, imports=imports)
