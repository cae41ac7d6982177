"""Each rule, on a trace that keeps it and on the same trace with one thing wrong."""

import pytest
from lines import ALL, RING, STATE, TEXT, WINDOW, chunk, header, line, request, state, step

from multikv_conformance.judges.audit import Audit
from multikv_conformance.trace.lines import RECORD
from multikv_conformance.verdict.finding import Mismatch, Notes
from multikv_contract.formats import from_json

A = [request("a", 5), step("a", 0, 5, [1, 2])]
DONE, IDLE = line("done"), line("idle")
PAIRS = {}


def judge(lines):
    first, *rest = (
        from_json(RECORD, {k: v for k, v in each.items() if v is not None}) for each in lines
    )
    notes = Notes()
    audit = Audit(first, notes)
    for record in rest:
        audit.see(record)
    return notes


def pair(checker, words):
    return lambda make: PAIRS.setdefault(make.__name__, (make, checker, words))


def identity(name, ours, theirs):
    def make(wrong):
        second = request("b", 6, **(theirs if wrong else ours))
        first = request("a", 5, **ours), step("a", 0, 5, [1, 2])
        return [header(), *first, second, step("b", 4, 6, [1, 3])]

    PAIRS[name] = make, "reads", "under another identity"


def media(name, offset):
    return {"media": [{"id": name, "offset": offset, "length": 2}]}


identity("salt", {"salt": "x"}, {})
identity("adapter", {"adapter": "x"}, {"adapter": "y"})
identity("salt_as_adapter", {"salt": "x"}, {"adapter": "x"})
identity("media", media("x", 1), media("y", 1))
identity("media_offset", media("x", 1), media("x", 2))


@pair("reads", "holds nothing there")
def hit_past_what_was_written(wrong):
    hit = step("b", 8, 9, [1, 2, 3]) if wrong else step("b", 4, 9, [1, 3, 4])
    return [header(), *A, request("b", 9), hit]


@pair("reads", "needs block 1, which it has released")
def window_released_before_a_rollback(wrong):
    drafted = step("a", 4, 7, [1, 2, 3, 4], drafts=2)
    early = [line("table", "a", group=0, blocks=[None], column=0)] * wrong
    rest = [line("rollback", "a", tokens=2), step("a", 4, 6)]
    return [header(WINDOW), request("a", 4), step("a", 0, 4, [1, 2]), drafted, *early, *rest]


@pair("reads", "starts at token 8, and only 6 are known")
def rejected_drafts_count_as_computed(wrong):
    drafted = [step("a", 5, 8, drafts=2), line("rollback", "a", tokens=2)]
    return [header(), *A, *drafted, step("a", 6 + 2 * wrong, 7 + 2 * wrong, [1, 2, 3])]


@pair("reads", "holds what a left, and not zeros")
def first_chunk_reads_a_recycled_state(wrong):
    first = {"group": 0, "read": 1, "saved": [[1, 1]], "reads_first": True}
    earlier = [request("a", 4), step("a", 0, 4, [1], **state(None, [4, 1])), line("end", "a")]
    zeroed = [] if wrong else [{"op": "zero", "blocks": [1]}]
    return [header(STATE), *earlier, *zeroed, request("b", 1), step("b", 0, 1, [1], states=[first])]


@pair("reads", "holds token 5 of a")
def state_of_a_rejected_draft(wrong):
    first = step("a", 0, 4, [1, 2], **state(None, [4, 1]))
    drafted = step("a", 4, 6, drafts=1, **state(1, [5, 1], [6, 2]))
    following = step("a", 5, 6, **state(1 + wrong, [6, 1]))
    return [
        header(STATE),
        request("a", 4),
        first,
        drafted,
        line("rollback", "a", tokens=1),
        following,
    ]


@pair("reads", "holds nothing there")
def state_of_the_same_step(wrong):
    chunks = [
        chunk("a", 0, 4, [1], **state(None, [4, 1])),
        chunk("b", 4, 5, [1, 2], **state(1, [5, 2])),
    ]
    steps = [
        line("step", chunks=part) for part in ([chunks] if wrong else [chunks[:1], chunks[1:]])
    ]
    return [header(STATE), request("a", 4), request("b", 5), *steps]


@pair("reads", "(ring 3)")
def ring_left_out_of_a_hit(wrong):
    return [header(RING | {"restarts": not wrong}), request("a", 6), step("a", 4, 6, [1])]


@pair("reads", "with another next token")
def drafters_row_at_the_end_of_a_hit(wrong):
    other = line("request", "b", tokens=[*TEXT[:4], 99]), step("b", 4, 5, [1, 3], tokens=[99])
    return [header(ALL | {"reads_ahead": wrong}), *A, *other]


@pair("reads", "a reset made it void")
def hit_after_a_reset(wrong):
    second = step("b", 4, 5, [1, 3]) if wrong else step("b", 0, 5, [1, 3])
    return [header(), *A, line("end", "a"), line("reset"), request("b", 5), second]


@pair("reads", "holds nothing there")
def copy_on_write_without_the_copy(wrong):
    copied = [line("copy", source=2, target=3)] * (not wrong)
    return [header(), *A, *copied, step("a", 5, 6, [1, 3])]


@pair("writes", "b overwrites it in block 2")
def shared_block_written(wrong):
    forked = request("b", 5), line("copy", source=2, target=3), step("a", 5, 6)
    return [header(), *A, *forked, step("b", 5, 6, [1, 3 - wrong], tokens=[99])]


@pair("writes", "padding overwrites it")
def padding_on_a_live_slot(wrong):
    return [header(), *A, step("a", 5, 6, padding=[[0, 5 * wrong]])]


@pair("writes", "zeroing overwrites it")
def live_block_zeroed(wrong):
    return [header(), *A, line("zero", blocks=[3 - wrong])]


@pair("writes", "a copy of block 3 overwrites it")
def copy_the_wrong_way(wrong):
    return [header(), *A, line("copy", source=2 + wrong, target=3 - wrong)]


@pair("writes", "its lookahead has no slot")
def lookahead_past_the_table(wrong):
    return [header(), *A, step("a", 5, 6, lookahead=2 + wrong)]


@pair("writes", "written to block 3, which is not in its table")
def slot_outside_the_table(wrong):
    return [header(), *A, step("a", 5, 6, slots=[[9 + 4 * wrong]])]


def loading(*before):
    return [*before, line("table", "b", group=0, blocks=[1]), line("load", "b", start=0, end=4)]


@pair("transfers", "before step 1 has ended")
def load_races_a_step_in_flight(wrong):
    first = [header(steps_in_flight=2), *A, line("end", "a"), *[DONE] * (not wrong)]
    return loading(*first, request("b", 5))


@pair("transfers", "in which zeroing uses that block")
def load_races_zeroing(wrong):
    return loading(header(), request("b", 5), line("zero", blocks=[2 - wrong]))


@pair("transfers", "a writes block 1 during the load of b")
def block_reused_under_an_aborted_load(wrong):
    ended = [line("end", "b", reason="aborted"), *[line("arrived", "b")] * (not wrong)]
    return [*loading(header(), request("b", 5)), *ended, *A]


@pair("reads", "holds nothing there")
def step_before_its_load_ends(wrong):
    arrived = [line("arrived", "b")] * (not wrong)
    return [*loading(header(), request("b", 5)), *arrived, step("b", 4, 5, [1, 2])]


@pair("reads", "holds what a failed load left")
def failed_load_is_used(wrong):
    ran = [line("arrived", "b", failed_at=2), step("b", 4, 5, [1, 2])]
    again = [step("b", 2, 5)] * (not wrong)
    return [*loading(header(), request("b", 5)), *ran, *again, line("end", "b")]


@pair("transfers", "during the send of a")
def block_reused_under_a_send(wrong):
    sent = [line("send", "a", end=5), line("end", "a"), *[line("arrived", "a")] * (not wrong)]
    return [header(), *A, *sent, request("b", 2, salt="x"), step("b", 0, 2, [1])]


@pair("leaks", "expected 8, got 7")
def leak_at_the_end(wrong):
    return [header(late_free=True), *A, line("end", "a"), line("free", blocks=[8 - wrong]), IDLE]


@pair("leaks", "expected 6, got 5")
def late_free_undeclared(wrong):
    return [header(late_free=not wrong), *A, line("free", blocks=[5])]


@pair("leaks", "expected 6, got 7")
def held_block_counted_free(wrong):
    return [header(late_free=True), *A, line("free", blocks=[6 + wrong])]


@pair("leaks", "at most 1, and holds 2")
def more_than_its_bound(wrong):
    return [header(ALL | {"most_blocks": 2 - wrong}), *A]


@pair("leaks", "held by groups 0 and 1")
def one_block_in_two_groups(wrong):
    return [header(ALL, ALL), request("a", 2), step("a", 0, 2, [1], [2 - wrong])]


@pair("leaks", "twice in one table")
def one_block_in_two_columns(wrong):
    return [header(), request("a", 5), step("a", 0, 5, [1, 2 - wrong])]


@pair("leaks", "outside its pool")
def block_outside_the_pool(wrong):
    return [header(), request("a", 2), step("a", 0, 2, [8 + wrong])]


@pair("progress", "never ends")
def request_left_behind(wrong):
    return [header(), *A, *[line("end", "a")] * (not wrong), IDLE]


@pair("progress", "nothing else holds a block")
def preempted_alone(wrong):
    return [header(), *A, line("free", blocks=[6]), line("release", "a", for_room=wrong)]


@pair("progress", "not its prompt")
def other_tokens_than_the_prompt(wrong):
    return [header(), request("a", 2), step("a", 0, 2, [1], tokens=[10, 11 + wrong])]


@pair("progress", "must compute all after its first 3")
def hit_past_its_limit(wrong):
    return [header(), *A, request("b", 6, max_hit=4 - wrong), step("b", 4, 6, [1, 3])]


def reused(wrong, **policy):
    second = step("b", 0, 6, [3, 4]) if wrong else step("b", 4, 6, [1, 3])
    return [header(reuse={"unit": 4, **policy}), *A, request("b", 6), second]


@pair("reuse", "expected at least 4, got 0")
def promised_hit_lost(wrong):
    return reused(wrong, promised=True)


@pair("reuse", "the end of its prompt")
def end_not_kept(wrong):
    second = step("b", 0, 6, [3, 4]) if wrong else step("b", 4, 6, [1, 3])
    policy = {"unit": 4, "keeps": ["end"], "promised": True}
    return [header(reuse=policy), request("a", 4), step("a", 0, 4, [1]), request("b", 6), second]


@pair("reuse", "expected at least 4, got 0")
def hit_lost_beyond_the_margin(wrong):
    return reused(wrong=True, promised=True, margin=1 if wrong else 2)


@pair("reuse", "expected at least 4, got 0")
def hit_lost_once_the_margin_is_computed(wrong):
    first = request("a", 6), step("a", 0, 5 if wrong else 4, [1, 2])
    policy = {"unit": 4, "promised": True, "margin": 1}
    return [header(reuse=policy), *first, request("b", 6), step("b", 0, 6, [3, 4])]


@pair("reuse", "expected at least 4, got 0")
def hit_lost_before_media(wrong):
    second = request("b", 6, media=[{"id": "x", "offset": 4, "length": 1}])
    policy = {"unit": 4, "promised": True, "media": wrong}
    return [header(reuse=policy), *A, second, step("b", 0, 6, [3, 4])]


@pair("reuse", "where it parted from an earlier request")
def junction_not_kept(wrong):
    def prompt(name, tail):
        return line("request", name, tokens=[*TEXT[:4], *[tail] * 5])

    def run(name, tail, start, table):
        return step(name, start, 9, table, tokens=prompt(name, tail)["tokens"][start:])

    policy = {"unit": 4, "keeps": ["prompt", "junction"], "promised": True}
    third = run("c", 3, 0, [7, 8, 9]) if wrong else run("c", 3, 4, [1, 8, 9])
    earlier = [prompt("a", 1), run("a", 1, 0, [1, 2, 3]), prompt("b", 2), run("b", 2, 0, [4, 5, 6])]
    return [header(blocks=16, reuse=policy), *earlier, prompt("c", 3), third]


@pytest.mark.parametrize(("make", "checker", "words"), PAIRS.values(), ids=PAIRS)
def test_a_rule(make, checker, words):
    assert judge(make(wrong=False)).warnings == []
    with pytest.raises(Mismatch) as failure:
        judge(make(wrong=True))
    finding = failure.value.finding
    assert finding.checker == checker
    assert words in " ".join([finding.subject, finding.difference, *finding.changes])


def test_lost_reuse_is_a_warning_unless_it_was_promised():
    (warning,) = judge(reused(wrong=True)).warnings
    assert "expected at least 4, got 0" in warning


def test_no_hit_is_due_once_the_pool_has_been_used_up():
    others = [request("x", 9, salt="x"), step("x", 0, 9, [3, 1, 2]), line("end", "x")]
    lines = [*A, line("end", "a"), *others, request("b", 6), step("b", 0, 6, [1, 2])]
    assert judge([header(blocks=4, reuse={"unit": 4, "promised": True}), *lines]).seen["steps"] == 3
