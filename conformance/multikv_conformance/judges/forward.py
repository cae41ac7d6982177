"""The forward level: a miniature's logits against transformers', and against the reference's."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.judges.narrow import for_a_model
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import Chunk, Topology
from multikv_models.forward import load_model
from multikv_models.miniatures import Miniature

TOLERANCE = 1e-4
_LAYER_TOLERANCE = 1e-3  # only for naming the layer, once the logits are known to be wrong

Tokens = tuple[int, ...]


@lru_cache(maxsize=64)
def _uncached(miniature: Miniature, tokens: Tokens) -> list[Tensor]:
    with torch.inference_mode():
        return load_model(miniature).uncached_outputs(tokens)


class Oracle:
    """transformers' outputs for any prefix of some sequences. Each sequence is run once, whole."""

    def __init__(self, miniature: Miniature, sequences: Iterable[Tokens]) -> None:
        self.miniature = miniature
        self._longest_first = sorted(set(sequences), key=lambda tokens: (-len(tokens), tokens))

    def whole(self, tokens: Tokens) -> Tokens:
        """The sequence that stands in for `tokens`."""
        return next((s for s in self._longest_first if s[: len(tokens)] == tokens), tokens)

    def outputs(self, tokens: Tokens, start: int) -> list[Tensor]:
        """Each layer's output, and last the logits, for the tokens from `start`."""
        whole = _uncached(self.miniature, self.whole(tokens))
        return [output[start : len(tokens)] for output in whole]


class Engine(Protocol):
    """A backend that runs the miniature itself."""

    def outputs(self, chunks: Sequence[Chunk], pasts: Sequence[Sequence[int]]) -> list[Tensor]: ...


class ForwardRun:
    """Runs steps of a miniature over a backend's store, or has an engine run them.

    `logits` keeps each prefix's.
    """

    def __init__(
        self,
        dirty: DirtyStore,
        engine: Engine | None,
        oracle: Oracle,
        reference: dict[Tokens, Tensor],
    ) -> None:
        self._engine, self._dirty = engine, for_a_model(dirty)
        self._oracle, self._reference = oracle, reference
        self.logits: dict[Tokens, Tensor] = {}

    def run(self, stepped: Stepped) -> list[Tensor]:
        """Judges one step. Returns the logits of each chunk's last token."""
        self._dirty.begin(stepped)
        outputs = self._outputs(stepped)
        last, first = [], 0
        for chunk, history in zip(stepped.chunks, stepped.histories, strict=True):
            own = [output[first : first + len(chunk.tokens)].cpu() for output in outputs]
            first += len(chunk.tokens)
            start = len(history.tokens) - len(chunk.tokens)
            where = f"of {chunk.request} at {stepped.subject}"
            compare_outputs(self._oracle, history.tokens, start, own, where)
            for position, logits in enumerate(own[-1], start):
                prefix = history.tokens[: position + 1]
                self.logits[prefix] = logits
                if prefix in self._reference:
                    token = f"token {position} {where}"
                    compare_logits(self._reference[prefix], logits, "the reference", token)
            last.append(own[-1][-1])
        return last

    def _outputs(self, stepped: Stepped) -> list[Tensor]:
        if self._engine is not None:
            pairs = zip(stepped.chunks, stepped.histories, strict=True)
            pasts = [history.tokens[: -len(chunk.tokens)] for chunk, history in pairs]
            return self._engine.outputs(stepped.chunks, pasts)
        model = load_model(self._oracle.miniature, self._dirty.device)
        with torch.no_grad():
            return model.outputs(stepped.chunks, stepped.step, self._dirty.index, self._dirty.store)


def compare_outputs(
    oracle: Oracle, tokens: Tokens, start: int, got: list[Tensor], where: str
) -> None:
    """`got` ends in the logits from `start` on. Layer outputs before them help to place a fault."""
    expected = oracle.outputs(tokens, start)
    if _within(expected[-1], got[-1], TOLERANCE):
        return
    for row in range(len(tokens) - start):
        if not _within(expected[-1][row], got[-1][row], TOLERANCE):
            pairs = enumerate(zip(expected[:-1], got[:-1], strict=False))
            wrong = [n for n, (a, b) in pairs if not _within(a[row], b[row], _LAYER_TOLERANCE)]
            subject = _layer(oracle.miniature.topology, wrong[0]) if wrong else "logits"
            token = f"token {start + row} {where}"
            compare_logits(expected[-1][row], got[-1][row], "transformers", token, subject)


def _layer(topology: Topology, layer: int) -> str:
    """The layer with its caches. In a miniature, a borrower's name holds its layer's number."""
    names = [cache.name for cache in topology.caches if cache.layer == layer]
    borrows = topology.borrows.items()
    names += [f"{name}, which borrows {owner}" for name, owner in borrows if f".{layer}." in name]
    return f"layer {layer} ({', '.join(names)})"


def compare_logits(
    expected: Tensor, got: Tensor, source: str, token: str, subject: str = "logits"
) -> None:
    if not _within(expected, got, TOLERANCE):
        worst = int((expected - got).abs().nan_to_num(nan=torch.inf).argmax())
        difference = (
            f"logit {worst} of {token}: expected {expected[worst]:.6f}, got {got[worst]:.6f}"
        )
        rule = f"However a sequence is cached, its logits are within {TOLERANCE} of {source}."
        raise Mismatch(Finding("forward", subject, difference, rule))


def _within(expected: Tensor, got: Tensor, tolerance: float) -> bool:
    if expected.shape != got.shape:
        return False
    return bool(((expected - got).abs() <= tolerance).all())  # false for NaN
