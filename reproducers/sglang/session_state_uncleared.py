"""SGLang 1.0.1: on a Mamba model, a session's request can start from another request's state.

A prefix match takes a state slot and stages a copy into it. If the request is not admitted,
`_drop_unadmitted_match` drops the copy and the clear, but frees the slot only outside a session.
If the prefix is then evicted, the request runs from token 0 on a slot that nothing has cleared.
"""

import sys

from weightless import QWEN3_NEXT, Server, compare

PREFIX = [1, 2, 3] * 30


def wait_behind_a_long_request(session: str) -> list[str]:
    sizes = {"max_total_tokens": 256, "max_mamba_cache_size": 20}
    server = Server(QWEN3_NEXT, enable_streaming_session=True, **sizes)
    server.open("s")
    server.send("cached", PREFIX, new=1)
    server.run()
    server.send("long", [4, 5] * 70, new=110)
    server.run(turns=3)
    server.states()[server.states() == 0] = 99  # as earlier requests leave the free slots
    server.send("waiting", PREFIX + [6] * 60, new=1, session=session)
    server.run(turns=200)
    return server.faults()


def main() -> int:
    control = wait_behind_a_long_request(session="")
    return compare(control, trial=wait_behind_a_long_request(session="s"))


if __name__ == "__main__":
    sys.exit(main())
