"""A case's events, replayed at one of the three levels that have any."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from multikv_conformance.backends.candidate import REFERENCE, THE_REFERENCE
from multikv_conformance.cases.described import abilities_used, described_workload
from multikv_conformance.declared import OWN_CHOICES
from multikv_conformance.judges.allocate import Audited, Lockstep, Stepped
from multikv_conformance.judges.following import Follower
from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.runner.auditing import KeptAudit, judge_workload, keeping_traces
from multikv_conformance.runner.planned import Planned
from multikv_conformance.trace.driver import Driver
from multikv_conformance.trace.recorder import with_own_choices
from multikv_conformance.verdict.behaviours import model_kind
from multikv_conformance.verdict.finding import Inapplicable, Mismatch, Notes, differences, mismatch
from multikv_contract import Batch, Case, Level, Plan
from multikv_models.miniatures import MINIATURES

if TYPE_CHECKING:
    from torch import Tensor

    from multikv_conformance.judges.forward import ForwardRun, Oracle, Tokens


def replay(trial: Planned, level: Level) -> None:
    if level == "allocate" and (trial.case.workload or trial.candidate.backend.schedules):
        _play(trial)
    elif level == "allocate":
        for _ in steps(trial, trial.notes):
            pass
    elif first_overlap(trial.plan):
        raise Inapplicable("the plan's pages overlap, so no store accepts it")
    elif level == "store":
        store_checksums(trial)
    else:
        _judge_forward(trial)


def _play(trial: Planned) -> None:
    """A scheduler gets events as the workload that they describe."""
    case, plan, backend = trial.case, trial.plan, trial.candidate.backend
    workload = case.workload or described_workload(case, plan)
    if lacking := abilities_used(case.options, workload) - {*backend.offer.abilities}:
        raise Inapplicable(f"the scheduler does not have the ability {min(lacking)}")
    if _pins_own_answers(case, plan):
        trial.notes.skipped["expect.allocate holds an allocator's answers, and no scheduler's"] += 1
    given = case.topology, plan, case.options, workload.serving
    reference = partial(THE_REFERENCE.backend.scheduler, *given)
    own = backend.schedules or trial.candidate.own_block_ids
    try:
        scheduler = backend.scheduler(*given)
        header = scheduler.header
        if own and not backend.schedules:
            header = with_own_choices(header, plan, case.options)
        twin = None if own or backend.part is REFERENCE else reference()
        audit = judge_workload(scheduler, header, workload, trial.notes, twin)
    except Mismatch as failure:
        failure.case = replace(case, source=None, events=(), workload=workload, expect=None)
        raise
    if case.events and not OWN_CHOICES & {*trial.candidate.limits}:
        with keeping_traces(None), suppress(Mismatch):  # no measure where a request outgrows it
            usual = reference()
            due = judge_workload(usual, usual.header, workload, Notes(), None)
            model = model_kind(plan.groups)
            trial.notes.measure("reuse", model, audit.hit_tokens, due.hit_tokens)
            trial.notes.measure("density", model, due.most_used, audit.most_used)


def _pins_own_answers(case: Case, plan: Plan) -> bool:
    """Whether `expect.allocate` holds anything but the reference's choices."""
    golden = (case.expect or {}).get("allocate")
    if golden is None or case.source != "reference":
        return golden is not None
    driver = Driver(plan, REFERENCE.allocator(plan, case.options))
    return any(differences(golden, [driver.apply(event).outcome for event in case.events]))


def steps(trial: Planned, notes: Notes | None = None) -> Iterator[tuple[int, Stepped]]:
    """Judges the allocator on every event, and yields each step with its event's number."""
    case, plan, candidate, notes = trial.case, trial.plan, trial.candidate, notes or Notes()
    own = candidate.own_block_ids and not candidate.backend.schedules
    allocator = candidate.backend.allocator(plan, case.options, case.topology)
    audited = Audited(plan, case.options, allocator, partial(KeptAudit, notes=notes), own=own)
    judge: Follower | Lockstep
    if own and not _pins_own_answers(case, plan):
        judge = Follower(audited, candidate.limits, notes)
    else:
        golden = None if candidate.backend.schedules else (case.expect or {}).get("allocate")
        judge = Lockstep(audited, golden)
    for number, event in enumerate(case.events):
        for stepped in judge.apply(number, event):
            yield number, stepped
    judge.finish()


def _is_scripted(case: Case, number: int, stepped: Stepped) -> bool:
    """Only then do a golden file's values describe it."""
    return case.events[number] == Batch(stepped.chunks)


def store_checksums(trial: Planned) -> list[list[int]]:
    """Judges the store by tagged reads, and returns what a golden file keeps of them."""
    from multikv_conformance.judges.store import TaggedReads
    from multikv_conformance.runner.stores import opened

    case = trial.case
    golden = (case.expect or {}).get("store")
    sums: list[list[int]] = [[] for _ in case.events]
    with opened(trial, "store") as dirty:
        reads = TaggedReads(dirty)
        for number, stepped in steps(trial):
            sums[number] = got = reads.run(stepped)
            if golden and _is_scripted(case, number, stepped) and golden[number] != got:
                rule = "The reads return the rows that the golden file recorded."
                field = "checksums of the caches"
                raise mismatch("store", stepped.subject, field, golden[number], got, rule)
    return sums


def stepped_sequences(case: Case, plan: Plan) -> list[list[tuple[int, ...]]]:
    """For each event, the tokens so far of each request that it steps."""
    driver = Driver(plan, REFERENCE.allocator(plan, case.options))
    sequences = []
    for event in case.events:
        ran = driver.apply(event).step is not None
        chunks = event.chunks if ran and isinstance(event, Batch) else ()
        sequences.append([driver.requests[chunk.request].tokens for chunk in chunks])
    return sequences


def oracle_for(case: Case, plan: Plan) -> "Oracle":
    from multikv_conformance.judges.forward import Oracle

    assert case.miniature is not None
    sequences = [tokens for event in stepped_sequences(case, plan) for tokens in event]
    return Oracle(MINIATURES[case.miniature], sequences)


def _judge_forward(trial: Planned) -> None:
    reference = _reference_logits(replace(trial.case, expect=None), trial.plan)
    if trial.candidate.backend.part is not REFERENCE or trial.case.expect is not None:
        _run_forward(trial, reference)


@lru_cache(maxsize=4)
def _reference_logits(case: Case, plan: Plan) -> "dict[Tokens, Tensor]":
    """The reference's own run, which is judged by transformers and kept for the next backend."""
    import torch

    # No backend's code runs in this mode, which forbids changing its tensors outside.
    with torch.inference_mode():
        return _run_forward(Planned(case, THE_REFERENCE, given_plan=plan), {}).logits


def _run_forward(trial: Planned, reference: "dict[Tokens, Tensor]") -> "ForwardRun":
    import torch

    from multikv_conformance.backends.protocol.client import EngineBackend
    from multikv_conformance.backends.protocol.forward import EngineModel
    from multikv_conformance.judges.forward import ForwardRun, compare_logits
    from multikv_conformance.runner.stores import opened

    case, plan = trial.case, trial.plan
    oracle = oracle_for(case, plan)
    backend, engine = trial.candidate.backend, None
    if isinstance(backend.part, EngineBackend) and backend.part.runs_models:
        engine = EngineModel(backend.part, oracle.miniature, case.options)
        if backend.traits.is_narrow(case.topology):
            raise Inapplicable("the engine's own model is held to float32, and it declares less")
    golden = (case.expect or {}).get("forward")
    with opened(trial, "forward", engine.store if engine else None) as dirty:
        run = ForwardRun(dirty, engine, oracle, reference)
        for number, stepped in steps(trial):
            last = run.run(stepped)
            due = golden[number] if golden and _is_scripted(case, number, stepped) else ()
            for chunk, expected, got in zip(stepped.chunks, due, last, strict=False):
                token = f"the last token of {chunk.request} at {stepped.subject}"
                wanted = torch.tensor(expected)
                compare_logits(wanted, got[: len(expected)], "the golden file", token)
    return run
