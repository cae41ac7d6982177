"""SGLang 1.0.1: preempting a streaming session's turn by priority crashes the scheduler.

The urgent request is admitted in the place of the turn, whose row stays with its session.
"""

import sys

from weightless import LLAMA, Server, compare


def preempt(session: str) -> list[str]:
    flags = {"enable_streaming_session": True, "enable_priority_scheduling": True}
    server = Server(LLAMA, max_running_requests=1, **flags)
    server.open("s")
    server.send("turn", [1, 2, 3], new=10, session=session, priority=0)
    server.run(turns=4)
    server.send("urgent", [4, 5, 6], new=2, priority=100)
    server.run()
    return server.faults()


def main() -> int:
    return compare(control=preempt(session=""), trial=preempt(session="s"))


if __name__ == "__main__":
    sys.exit(main())
