"""`multikv serve`."""

import os
import sys
from contextlib import closing

import click

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.backends.protocol.server import serve as serve_requests
from multikv_contract import BadInput


@click.command()
@click.option("--backend", default="optimized", show_default=True)
def serve(backend: str) -> None:
    """Be an engine: answer the protocol's requests on stdin and stdout."""
    if sys.stdin is None or sys.stdout is None or sys.stderr is None:
        raise BadInput("needs stdin, stdout and stderr to be open", "serve")
    os.environ.setdefault("NUMBA_NUM_THREADS", "1")
    # Whatever the backend prints, from Python or from C, goes to stderr.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        sys.stdout = sys.stderr
        with closing(load_candidate(("--backend", backend))) as candidate:
            serve_requests(candidate, sys.stdin.buffer, answers)
