"""SGLang 1.0.1: with --enable-mixed-chunk, a Mamba state is cached under the wrong prefix.

The decodes take their tokens from the chunk, so a prompt's next chunk starts off the page grid.
Its checkpoint is a multiple of 64 tokens from that start. The tree rounds the key down to a page
and keeps the state as it is, so a later hit goes on from a state that has seen more tokens.
"""

import sys

from weightless import QWEN3_NEXT, Server, compare

PROMPT = [1, 2, 3] * 100


def repeat_a_prompt(*, mixed: bool) -> list[str]:
    sizes = {"page_size": 64, "chunked_prefill_size": 128, "max_total_tokens": 2048}
    server = Server(QWEN3_NEXT, enable_mixed_chunk=mixed, max_mamba_cache_size=20, **sizes)
    server.send("decoding", [4, 5], new=20)
    server.run(turns=3)
    for rid in ("first", "second"):
        server.send(rid, PROMPT, new=1)
        server.run()
    return server.faults()


def main() -> int:
    return compare(control=repeat_a_prompt(mixed=False), trial=repeat_a_prompt(mixed=True))


if __name__ == "__main__":
    sys.exit(main())
