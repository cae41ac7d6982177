"""The logits of a life cycle: against transformers', or, if they are narrow, a cold run's."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import chain
from random import Random
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from multikv_conformance.judges.forward import TOLERANCE
from multikv_conformance.trace.sequences import Player, Reading, Tokens
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import Batch, Chunk, Unsupported
from multikv_contract.sequences import SequenceCase, Sequences, Setup
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.checkpoints.oracle import load_oracle
from multikv_models.miniatures import VOCABULARY

Logits: TypeAlias = NDArray[np.float32]
Start = Callable[[Setup], Sequences]

# A narrow engine's tolerance is so many times the error that nine in ten tokens of a control keep.
_FACTOR, _QUANTILE = 4, 0.9
_MOST_NOISE = 0.1  # twice that of an 8-bit cache
# By whether an engine is narrow: rows whose scores differ by less than this share are tied.
_TIE = {False: 2e-5, True: 0.05}
_CONTROL = tuple(Random(0).choices(range(VOCABULARY), k=48))
_CONTROL_STEPS, _COLD_STEP = (48, 7), 64
_STORY_LINES = 8


def judge_logits(case: SequenceCase, played: Player, start: Start) -> None:
    """A token at which rounding may rightly tip a top-k is not judged, and is counted as a tie."""
    narrow, exact = played.room.narrow, partial(_uncached, case.checkpoint)
    source, tolerance = "transformers", TOLERANCE
    if narrow:
        source, tolerance = "a cold run", _calibrated(case, start)
    standard = cache(
        lambda text: _cold(case, start, text, _COLD_STEP) if narrow else exact(text)[0]
    )
    texts = sorted({r.history.tokens for r in played.readings}, key=lambda t: (-len(t), t))
    for reading in played.readings:
        tokens = reading.history.tokens
        whole = next(text for text in texts if text[: len(tokens)] == tokens)  # it is run once
        own = slice(reading.start, len(tokens))
        expected, is_clear = standard(whole)[own], exact(whole)[1][own] > _TIE[narrow]
        played.seen.update({"tokens": int(is_clear.sum()), "ties": int((~is_clear).sum())})
        for row in np.flatnonzero(is_clear & (_errors(expected, reading.logits) > tolerance)):
            rule = (
                f"However a sequence is cached, its logits are within {tolerance:.2g} of {source}."
            )
            raise _failure(reading, int(row), expected[row], rule)


def _failure(reading: Reading, row: int, expected: Logits, rule: str) -> Mismatch:
    got = reading.logits[row]
    worst = int(np.nan_to_num(np.abs(expected - got), nan=np.inf).argmax())
    subject = f"event {reading.number} · request {reading.request}, token {reading.start + row}"
    difference = f"logit {worst}: expected {expected[worst]:.6f}, got {got[worst]:.6f}"
    story = reading.history.story[-_STORY_LINES:]
    return Mismatch(Finding("forward", subject, difference, rule, story, "logits"))


def _calibrated(case: SequenceCase, start: Start) -> float:
    """Raises `Mismatch` if the controls are further from transformers than rounding explains."""
    exact, margins = _uncached(case.checkpoint, _CONTROL)
    controls = (_cold(case, start, _CONTROL, size) for size in _CONTROL_STEPS)
    errors = (_errors(exact, control)[margins > _TIE[True]] for control in controls)
    noise = max(float(np.quantile(each, _QUANTILE)) for each in errors)
    if not noise <= _MOST_NOISE:
        difference = f"a request alone, of {len(_CONTROL)} tokens, is off by {noise:.2g}"
        rule = f"Narrow numbers keep logits within {_MOST_NOISE} of transformers."
        raise Mismatch(Finding("forward", "control", difference, rule, checker="logits"))
    return max(_FACTOR * noise, TOLERANCE)


def _errors(expected: Logits, got: Logits) -> Logits:
    """Each token's largest. NaN is as far off as can be."""
    return cast(Logits, np.nan_to_num(np.abs(expected - got), nan=1e30).max(axis=1))


@lru_cache(maxsize=256)
def _uncached(checkpoint: str, tokens: Tokens) -> tuple[Logits, Logits]:
    logits, margins = load_oracle(CHECKPOINTS[checkpoint]).with_margins(tokens)
    return logits.numpy(), margins.numpy()


def _cold(case: SequenceCase, start: Start, tokens: Tokens, size: int) -> Logits:
    """The text alone, on an engine just started with the case's settings."""
    setup = Setup(max_requests=1, cache_tokens=len(tokens), settings=case.setup.settings)
    pieces = [tokens[at : at + size] for at in range(0, len(tokens), size)]
    steps = tuple(Batch((Chunk("cold", piece, len(piece) - 1),)) for piece in pieces)
    played = Player(replace(case, setup=setup, events=steps), start(setup))
    logits = np.array(list(chain.from_iterable(reading.logits for reading in played.readings)))
    if len(logits) < len(tokens):
        raise Unsupported(
            "the engine has no room for a cold run, by which narrow logits are judged"
        )
    return logits
