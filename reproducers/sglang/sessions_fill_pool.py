"""SGLang 1.0.1: streaming sessions that wait for their next turns fill the pool for good.

Their rows cannot be evicted and no waiting turn is retracted. Each session fits the pool alone.
"""

import sys

from weightless import LLAMA, Server, compare


def two_sessions(tokens: int) -> list[str]:
    server = Server(LLAMA, enable_streaming_session=True, max_total_tokens=tokens)
    for session, token in (("a", 1), ("b", 2)):
        server.open(session)
        server.send(f"{session}1", [token] * 24, new=2, session=session)
    server.run()
    for session in "ab":
        server.send(f"{session}2", [3] * 16, new=2, session=session)
    server.run(turns=200)
    return server.faults()


def main() -> int:
    return compare(control=two_sessions(128), trial=two_sessions(64))


if __name__ == "__main__":
    sys.exit(main())
