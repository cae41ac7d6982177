"""SGLang 1.0.1: --schedule-policy dfs-weight crashes on a streaming session's second turn.

The turn matches the session's `_VirtualNode`, which the policy looks up as a node of the tree.
"""

import sys

from weightless import LLAMA, Server, compare


def two_turns(policy: str) -> list[str]:
    server = Server(LLAMA, enable_streaming_session=True, schedule_policy=policy)
    server.open("s")
    for rid in ("first", "second"):
        server.send(rid, [1, 2, 3], new=2, session="s")
        server.run()
    return server.faults()


def main() -> int:
    return compare(control=two_turns("lpm"), trial=two_turns("dfs-weight"))


if __name__ == "__main__":
    sys.exit(main())
