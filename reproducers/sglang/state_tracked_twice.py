"""SGLang 1.0.1: two overlapped verify steps save their Mamba states in the same slot.

The slot to track into changes only when a step's result is processed, and by then the next step
has been launched. If both cross a multiple of --mamba-track-interval, the prefix cache gets one
state under the other's length. Start-up asks only for an interval of one step's draft tokens.
"""

import sys

from weightless import QWEN3_NEXT, SAMPLED, Server, compare


def conversation(**flags: object) -> list[str]:
    drafts = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 64}
    states = {"mamba_radix_cache_strategy": "extra_buffer", "max_mamba_cache_size": 20}
    server = Server(QWEN3_NEXT, mamba_track_interval=64, **drafts, **states, **flags)
    server.send("first", [1, 2, 3], new=129)
    server.run()
    server.send("second", [1, 2, 3, *[SAMPLED] * 129, 4], new=1)
    server.run()
    return server.faults()


def main() -> int:
    return compare(control=conversation(disable_overlap_schedule=True), trial=conversation())


if __name__ == "__main__":
    sys.exit(main())
