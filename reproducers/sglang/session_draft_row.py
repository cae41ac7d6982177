"""SGLang 1.0.1: with speculative decoding, a streaming session keeps a row that no step computed.

A turn's last token has been sampled and not yet run, but its slot is allocated, for drafts.
`StreamingSession.try_cache_finished_req` commits up to that token, so the next turn attends to a
rejected draft or to whatever the slot held before. Without drafts the same turns are right.
"""

from weightless import LLAMA, Server


def two_turns(**flags: object) -> list[str]:
    server = Server(LLAMA, enable_streaming_session=True, **flags)
    server.open("s")
    for rid, prompt in (("first", [1, 2, 3]), ("second", [4, 5])):
        server.send(rid, prompt, new=3, session="s")
        server.run()
    assert server.finished == ["first", "second"]
    return server.wrong[:1]


assert not two_turns(disable_overlap_schedule=True)
drafts = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 2}
wrong = two_turns(disable_overlap_schedule=True, **drafts)
assert not wrong, wrong[0]
