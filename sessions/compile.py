"""The session that checks the path `cuda` with no GPU."""

import nox

from sessions.environment import python


@nox.session(name="compile")
def compile_kernels(session: nox.Session) -> None:
    """Run the suite on a stand-in for a GPU, and compile the kernels. `-- --sample` is quicker."""
    sample = ["--sample"] * ("--sample" in session.posargs)
    python(session, "-m", "multikv_optimized.kernels.compile", *sample)
    python(session, "-m", "gpu.standin", *session.posargs)
