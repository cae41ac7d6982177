"""The session that runs the benchmarks."""

import nox

from sessions.environment import APART, python
from sessions.llama_cpp import fetch_llama_cpp, use_llama_cpp
from sessions.vllm import install_vllm


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks, beside llama.cpp too; and vLLM, once `nox -s vllm` has installed it."""
    imports = install_vllm(session) if (APART / "vllm/release/installed").exists() else []
    use_llama_cpp(session, fetch_llama_cpp(session))
    python(session, "-m", "benchmarks", *session.posargs, imports=imports)
