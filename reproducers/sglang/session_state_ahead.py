"""SGLang 1.0.1: a retracted turn of a streaming session applies a token to its Mamba state twice.

The session keeps the turn's row and running state. Under overlap the step in flight has advanced
that state, but its token is dropped. `try_match_prefix` resumes one token earlier, which is right
for attention rows, and the state stays where it was. SGLang's test switch forces the retraction.
"""

import sys
from unittest.mock import patch

from weightless import QWEN3_NEXT, Server, compare


def retract(session: str) -> list[str]:
    flags = {"enable_streaming_session": True, "disable_radix_cache": True}
    server = Server(QWEN3_NEXT, max_mamba_cache_size=20, **flags)
    server.open("s")
    server.send("other", [4, 5], new=20)
    server.run(turns=3)
    server.send("turn", [1, 2, 3], new=20, session=session)
    server.run(turns=4)
    with patch.multiple(
        "sglang.srt.managers.scheduler", TEST_RETRACT=True, TEST_RETRACT_INTERVAL=1
    ):
        server.run(turns=1)
    server.run()
    return server.faults()


def main() -> int:
    return compare(control=retract(session=""), trial=retract(session="s"))


if __name__ == "__main__":
    sys.exit(main())
