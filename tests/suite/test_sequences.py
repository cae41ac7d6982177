"""Engines that show only logits: what passes, what fails, and what is a known failure."""

import re
import shlex
import sys
from dataclasses import replace
from random import Random

import pytest
import text_engines as engines

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.cases.sequences import sequence_case
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.sequences import generated_life_cycles, judge_sequences
from multikv_conformance.verdict.finding import Mismatch, Notes
from multikv_contract import Batch, Chunk, Fork, Free, Rollback, Unsupported
from multikv_contract.formats import to_json
from multikv_contract.sequences import Restore, Save, SequenceCase, Setup
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.checkpoints.oracle import load_oracle

CHEAP = "lfm2-checkpoint"


def candidate(engine, **declared):
    return Candidate(Completed(engines.backend(engine, **declared)(), ""), ("--backend", "x"))


def generated(engine, examples=40):
    one = candidate(engine)
    seeds = map(str, range(examples))
    check = Check(one, CHEAP, "forward", "x", lambda: generated_life_cycles(one, CHEAP, seeds))
    return check.result("exact")


def step(**sizes):
    return Batch(tuple(Chunk(name, tuple(range(20, 20 + n))) for name, n in sizes.items()))


def life(*events, checkpoint=CHEAP, **setup):
    return SequenceCase(checkpoint=checkpoint, setup=Setup(**setup), events=events)


def judged(case, engine, **declared):
    return judge_sequences(case, candidate(engine, **declared), Notes())


@pytest.mark.parametrize(("engine", "examples"), [(engines.Texts, 8), (engines.Narrow, 3)])
def test_a_right_engine_passes(engine, examples):
    result = generated(engine, examples)
    assert (result.status, result.notes.seen["cases"]) == ("passed", examples)


@pytest.mark.parametrize(
    ("engine", "most_events"),
    [
        (engines.KeepsADraft, 3),
        (engines.NarrowKeepsADraft, 3),
        (engines.ForksBeforeRollback, 5),
        (engines.RestoresNothingOverARequest, 5),
        (engines.UndeclaredNarrow, 1),
        (engines.NarrowAndAlwaysWrong, 1),
    ],
)
def test_generated_life_cycles_find_a_fault_and_shrink_it(engine, most_events):
    result = generated(engine)
    assert result.status == "failed"
    assert len(result.reproducer.events) <= most_events
    with pytest.raises(Mismatch):
        judged(result.reproducer, engine)
    assert judged(result.reproducer, engines.Texts).seen["steps"]


def test_a_refusal_needs_a_full_cache_and_changes_nothing():
    freed = life(step(a=6), Free("a"), step(b=6), cache_tokens=10)
    refused = life(step(a=2, b=2), step(a=2, b=9), step(a=1), cache_tokens=12)
    with pytest.raises(Mismatch, match="it is full, though it would hold 6 tokens of 10"):
        judged(freed, engines.Leaks)
    with pytest.raises(Mismatch, match="request a, token 2"):
        judged(refused, engines.RefusesHalfway)
    assert judged(refused, engines.Texts).seen["refused steps"] == 1


def test_promised_drafts_must_roll_back():
    class Promises(engines.Texts):
        def __init__(self, *given):
            super().__init__(*given)
            self.room = replace(self.room, draft_tokens=5)

    drafts = Batch((Chunk("a", (1, 2, 3, 4, 5), 4),))
    assert judged(life(drafts, Rollback("a", 4)), engines.Texts).seen["steps"] == 1
    assert judged(life(drafts, step(b=1), Rollback("a", 4)), Promises).seen["steps"] == 2
    with pytest.raises(Mismatch, match="it refuses to roll a back to 1 tokens"):
        judged(life(drafts, Rollback("a", 4)), Promises)


def test_a_behaviour_counts_once_it_has_been_read():
    events = step(a=4), Rollback("a", 1), Fork("a", "b"), Save("a", "s"), Restore("c", "s")
    names = "rollbacks", "forks", "restores"
    for case, engine, counts in [
        (life(*events), engines.Texts, [0, 0, 0]),
        (life(*events, step(c=1)), engines.Texts, [1, 1, 1]),
        (life(*events, step(a=1)), engines.StepsOnly, [0, 0, 0]),
    ]:
        assert [judged(case, engine).seen[name] for name in names] == counts


def test_a_token_is_excused_only_at_a_tie():
    text = tuple(Random(0).choices(range(256), k=60))
    _, margins = load_oracle(CHECKPOINTS["qwen-checkpoint"]).with_margins(text)
    case = life(Batch((Chunk("a", text),)), checkpoint="qwen-checkpoint")

    def wrong_at(token):
        class Tipped(engines.Narrow):
            def step(self, chunks):
                [logits] = super().step(chunks)
                if chunks[0].request == "a":
                    logits[token] += 1
                return [logits]

        return Tipped

    assert 0 < judged(case, wrong_at(int(margins.argmin()))).seen["ties"] < 44
    with pytest.raises(Mismatch):
        judged(case, wrong_at(int(margins.nan_to_num(posinf=0).argmax())))


def test_a_known_failure_hides_no_other_fault_in_its_case():
    def without_forks(case, start):
        return replace(case, events=[e for e in case.events if not isinstance(e, Fork)]), start

    def idle(case, start):
        return case, start

    def knowing(**kinds):
        return {"workarounds": lambda *_: kinds}

    class Both(engines.ForksBeforeRollback, engines.RestoresNothingOverARequest):
        pass

    known = step(a=4), Rollback("a", 1), Fork("a", "b"), step(b=1)
    other = Save("a", "s"), Restore("b", "s"), step(b=1)
    with pytest.raises(Unsupported, match=r"^fork$"):
        judged(life(*known), Both, **knowing(before=[idle], fork=[without_forks], after=[idle]))
    with pytest.raises(Mismatch):
        judged(life(*known, *other), Both, **knowing(fork=[without_forks]))
    with pytest.raises(Mismatch):  # it does not need the second thing, so it is another fault
        judged(life(*known), Both, **knowing(fork=[without_forks, idle]))


def test_an_engine_that_only_steps_has_gaps():
    from multikv_conformance.suite.selection import Selection
    from multikv_conformance.suite.settings import Settings

    [scope] = Selection([candidate(engines.StepsOnly)], Settings(())).scopes()
    seen = generated(engines.StepsOnly, 3).notes.seen
    unseen = [name for name in scope.due if name.endswith(CHEAP) and not seen[name]]
    assert unseen == [f"{name} with {CHEAP}" for name in ("forks", "rollbacks", "restores")]
    assert scope.levels == ("forward",)


def test_through_the_protocol_an_abort_is_a_failure_with_the_last_output(run, save):
    def check(backend, *cases):
        serve = shlex.join([sys.executable, "-m", "multikv_cli", "serve", "--backend", backend])
        paths = [str(save(f"{n}.json", to_json(case))) for n, case in enumerate(cases)]
        return run(shlex.join(["multikv", "golden", "check", *paths, "--exec", serve]))

    cases = (sequence_case(Random(seed), CHEAP, {}) for seed in range(100))
    plain = [c for c in cases if not any(isinstance(e, Fork) for e in c.events)][:3]
    done = check("text_engines:Aborting", *plain, life(step(a=2), Fork("a", "b")))
    assert done.returncode == 1
    assert re.search(r"killed by signal 6.*ASSERT\(cell.pos >= 0\) failed", done.stdout, re.DOTALL)
    assert "3 passed, 1 failed" in done.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"checkpoint": "glm-checkpont"}, "checkpoint: 'glm-checkpont' is no checkpoint; did you"),
        ({"events": [to_json(Batch((Chunk("a", (256,)),)))]}, "events: hold the token 256"),
        ({"setup": {"max_requests": 0}}, "setup.max_requests: must be greater than 0"),
    ],
)
def test_bad_input(multikv, save, change, message):
    result = multikv("golden", "check", save("c.json", to_json(life(step(a=1))) | change))
    assert (result.exit_code, message in result.output) == (2, True)
