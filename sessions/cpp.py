"""The session that compiles C++."""

import nox

from sessions.environment import python

CLAIMED = ("README.md", "docs", "examples", "conformance/multikv_conformance/kit")


@nox.session
def cpp(session: nox.Session) -> None:
    """Test the C++ kit and its example, and check our claims. Needs cmake and nlohmann/json."""
    python(session, "-m", "multikv_cli", "claims", *CLAIMED)
    session.env["MULTIKV_TEST_CPP"] = "1"
    alone = "--confcutdir=tests/cpp"  # the other tests' fixtures import torch
    python(session, "-m", "pytest", "-q", "tests/cpp", alone, *session.posargs)
