"""The forward level of a user's own model: its logits on a store, against its uncached ones."""

from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.judges.forward import TOLERANCE, compare_logits
from multikv_conformance.judges.narrow import CallByCall, for_a_model
from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.runner.replay import steps
from multikv_conformance.runner.stores import opened
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Inapplicable, Mismatch
from multikv_contract import Unsupported
from multikv_models.cache.anatomy import failing_as
from multikv_models.own.model import OwnModel


def judge_own_model(trial: Trial, model: OwnModel) -> float:
    """Runs the trial's events. Returns the largest error of a logit."""
    if not trial.candidate.serves_models:
        raise Inapplicable(
            "the model runs on a backend's index, allocator or store, and it has none"
        )
    if first_overlap(trial.plan):
        raise Inapplicable("the plan's pages overlap, so no store accepts it")
    with opened(trial, "forward") as dirty:
        return _worst_error(trial, model, for_a_model(dirty))


def _worst_error(trial: Trial, model: OwnModel, dirty: DirtyStore | CallByCall) -> float:
    worst = 0.0
    for _, stepped in steps(trial):
        dirty.begin(stepped)
        try:
            got = model.logits(stepped.chunks, stepped.step, dirty.index, dirty.store, dirty.device)
        except Exception:
            for history, start in zip(stepped.histories, stepped.step.starts, strict=True):
                _without_store(model, history.tokens, start)
            raise
        for number, logits in enumerate(got):
            worst = max(worst, _compare(model, stepped, number, logits))
    return worst


def _compare(model: OwnModel, stepped: Stepped, chunk: int, got: Tensor) -> float:
    tokens, start = stepped.histories[chunk].tokens, stepped.step.starts[chunk]
    expected = model.uncached(tokens)[start:]
    try:
        for position, pair in enumerate(zip(expected, got, strict=True), start):
            token = f"token {position} of {stepped.chunks[chunk].request} at {stepped.subject}"
            compare_logits(*pair, "transformers", token)
    except Mismatch:
        control = _without_store(model, tokens, start)
        if (control - got).abs().max() <= TOLERANCE:
            raise Unsupported(_NOT_THE_BACKEND) from None
        raise
    return float((expected - got).abs().max())


_NOT_THE_BACKEND = "transformers itself departs from its uncached logits here, with no backend"


def _without_store(model: OwnModel, tokens: tuple[int, ...], start: int) -> Tensor:
    """The same step with no backend. What goes wrong then is transformers' fault, and a skip."""
    with failing_as("transformers itself fails here, with no backend"):
        control = model.without_store(tokens, start)
        if not (control - model.uncached(tokens)[start:]).abs().max() <= TOLERANCE:
            raise Unsupported(_NOT_THE_BACKEND)
    return control
