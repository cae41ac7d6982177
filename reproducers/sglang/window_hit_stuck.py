"""SGLang 1.0.1: a prefix hit keeps a request out of an idle server for ever.

The hit locks one window of a pool that holds two. Admission wants another window and a page for a
request that adds a window or more. The same request runs if it hits nothing.
"""

import sys

from weightless import WINDOWED, Server, compare


def second_prompt(first_token: int) -> list[str]:
    server = Server(WINDOWED, chunked_prefill_size=8, swa_full_tokens_ratio=64 / 512)
    server.send("a", [1] * 40, new=1)
    server.run()
    server.send("b", [first_token] * 40 + [3] * 40, new=1)
    server.run(turns=200)
    return server.faults()


def main() -> int:
    return compare(control=second_prompt(2), trial=second_prompt(1))


if __name__ == "__main__":
    sys.exit(main())
