"""SGLang 1.0.1: a lone prompt fills the window pool with its own chunks, and waits for ever.

Rows behind the window are freed when the next chunk is allocated, and that chunk is not admitted
until there is room. The pool here holds two windows, which the check at start-up accepts.
"""

import sys

from weightless import WINDOWED, Server, compare


def long_prompt(ratio: float) -> list[str]:
    server = Server(WINDOWED, chunked_prefill_size=32, swa_full_tokens_ratio=ratio)
    server.send("a", [1] * 100, new=2)
    server.run(turns=200)
    return server.faults()


def main() -> int:
    return compare(control=long_prompt(128 / 512), trial=long_prompt(64 / 512))


if __name__ == "__main__":
    sys.exit(main())
