"""A life cycle on an engine that shows only logits, and what is made of its failure."""

import os
from collections.abc import Iterable
from functools import cache, partial
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import cast

from multikv_conformance.backends.candidate import Candidate, Start, Workaround
from multikv_conformance.backends.protocol.process import SCRATCH_VARIABLE
from multikv_conformance.cases.sequences import sequence_case
from multikv_conformance.files import write_atomically
from multikv_conformance.runner.crash import crash_finding
from multikv_conformance.runner.several import several
from multikv_conformance.trace.sequences import Player
from multikv_conformance.verdict.behaviours import BY_CHECKPOINT, on_kind
from multikv_conformance.verdict.finding import Inapplicable, Mismatch, Notes
from multikv_contract import Unsupported
from multikv_contract.sequences import SequenceCase
from multikv_models.checkpoints import CHECKPOINTS


def generated_life_cycles(candidate: Candidate, checkpoint: str, seeds: Iterable[str]) -> Notes:
    settings = candidate.settings
    cases = (sequence_case(Random(f"{checkpoint}/{seed}"), checkpoint, settings) for seed in seeds)
    return several(partial(judge_sequences, case, candidate) for case in cases)


def judge_sequences(case: SequenceCase, candidate: Candidate, notes: Notes) -> Notes:
    """A failure is a known one, and so a skip, only if the case passes by each way round it.

    So the same symptom on other input fails, and so does another fault later in the same case.
    """
    if not candidate.backend.shows_only_logits:
        raise Unsupported("the backend does not have the method sequences")
    failure = _failure(case, candidate, (), notes)
    if failure is None:
        return notes
    known = candidate.workarounds(case, failure.finding)
    if not known or any(
        _failure(case, candidate, ways, notes) for ways in product(*known.values())
    ):
        raise failure
    *others, last = known
    needed = (
        why
        for why in others
        if _failure(case, candidate, [ways[0] for w, ways in known.items() if w != why], Notes())
    )
    raise Unsupported(next(needed, last))


def _failure(
    case: SequenceCase, candidate: Candidate, workarounds: Iterable[Workaround], notes: Notes
) -> Mismatch | None:
    steered, start = (
        case,
        cast(Start, lambda s: candidate.backend.sequences(_folder(case.checkpoint), s)),
    )
    for workaround in workarounds:
        steered, start = workaround(steered, start)
    try:
        _judge(steered, start, notes)
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:
        failure = (
            error if isinstance(error, Mismatch) else Mismatch(crash_finding("forward", error))
        )
        failure.case = case
        return failure
    return None


def _judge(case: SequenceCase, start: Start, notes: Notes) -> None:
    from multikv_conformance.judges.sequences import judge_logits

    played = Player(case, start(case.setup))
    if played.readings:
        judge_logits(case, played, start)
    if not played.seen["tokens"]:
        raise Inapplicable("no token of the case could be judged")
    notes.seen.update(played.seen)
    notes.seen.update({on_kind(name, case.checkpoint): played.seen[name] for name in BY_CHECKPOINT})


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="multikv-", dir=os.getenv(SCRATCH_VARIABLE))


@cache
def _folder(checkpoint: str) -> Path:
    """The checkpoint's config and weights, as `multikv export` writes them."""
    from multikv_models.checkpoints.published import published_files

    folder = Path(_scratch().name, checkpoint)
    for name, content in published_files(CHECKPOINTS[checkpoint]).items():
        write_atomically(folder / name, content)
    return folder
