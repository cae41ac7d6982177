"""SGLang 1.0.1: with speculative decoding, a streaming session keeps a row that no step computed.

A turn's last token has been sampled and not yet run, but its slot is allocated, for drafts.
`StreamingSession.try_cache_finished_req` commits up to that token, so the next turn attends to a
rejected draft or to whatever the slot held before. Without drafts the same turns are right.
"""

import sys

from weightless import LLAMA, Server, compare


def two_turns(**flags: object) -> list[str]:
    server = Server(LLAMA, enable_streaming_session=True, disable_overlap_schedule=True, **flags)
    server.open("s")
    for rid, prompt in (("first", [1, 2, 3]), ("second", [4, 5])):
        server.send(rid, prompt, new=3, session="s")
        server.run()
    return server.faults()


def main() -> int:
    drafts = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 2}
    return compare(control=two_turns(), trial=two_turns(**drafts))


if __name__ == "__main__":
    sys.exit(main())
