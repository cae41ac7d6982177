"""SGLang 1.0.1: on a Mamba model, aborting a streaming session's turn crashes the scheduler.

The turn is released into the tree with the session's `_VirtualNode` as its last node. If it has
tracked no state yet, `_select_finished_checkpoint` looks that up as a node of the tree.
"""

import sys

from weightless import QWEN3_NEXT, Server, compare


def abort(session: str) -> list[str]:
    server = Server(QWEN3_NEXT, enable_streaming_session=True, max_mamba_cache_size=20)
    server.open("s")
    server.send("turn", [1, 2, 3], new=20, session=session)
    server.run(turns=4)
    server.abort("turn")
    server.run()
    return server.faults()


def main() -> int:
    return compare(control=abort(session=""), trial=abort(session="s"))


if __name__ == "__main__":
    sys.exit(main())
