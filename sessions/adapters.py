"""The session that tests our adapters, each on the release whose behaviour its tests expect."""

import nox

from sessions.environment import python
from sessions.llama_cpp import fetch_llama_cpp, use_llama_cpp
from sessions.sglang import install_sglang
from sessions.vllm import install_vllm

_REQUIREMENTS = "tests/install/test_requirements.py"  # compares ours with an installed engine's


@nox.session
def adapters(session: nox.Session) -> None:
    """Test the adapters and reproducers, or those of `-- ENGINE...`: vllm, sglang, llama_cpp."""
    installers = {"vllm": install_vllm, "sglang": install_sglang}
    for engine in session.posargs or [*installers, "llama_cpp"]:
        tests = ["-m", "pytest", "-q", f"tests/{engine}"]
        if engine in installers:
            python(session, *tests, _REQUIREMENTS, imports=installers[engine](session))
        elif engine == "llama_cpp":
            use_llama_cpp(session, fetch_llama_cpp(session))
            python(session, *tests)
        else:
            session.error(f"{engine!r} is not vllm, sglang or llama_cpp")
