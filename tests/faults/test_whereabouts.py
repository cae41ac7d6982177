"""A store's failure says where the request's bytes are, and whether they were written."""

import re

import pytest

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.faults import store as faulty
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.replay import steps
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_reference import ReferenceBackend
from multikv_reference.store import RowStore


def candidate(part):
    backend = ReferenceBackend()
    backend.store = part
    return Candidate(Completed(backend, "faulty"), ("--backend", "faulty"))


def lines(part, scenario):
    with pytest.raises(Mismatch) as failure:
        Named(AWKWARD, scenario=scenario).trial(candidate(part)).run("store")
    return failure.value.finding.changes


class SkipsFirstRows(RowStore):
    def _token_slot(self, pages, token):
        is_skipped = pages.cache.name == "layers.1.attn" and token.position == 0
        return 0 if is_skipped else super()._token_slot(pages, token)


@pytest.mark.parametrize(
    ("part", "last"),
    [
        (SkipsFirstRows, r"row 0 is read from block (\d+), which holds bytes that were never wr"),
        (faulty.MaskByProduct, r"blocks \[(\d+)\] hold rows 0 to 0 as written, so the read is at"),
        (faulty.ShortPromptAsDecode, r"the state starts from zero, so block (\d+) must not be"),
        (faulty.ContinuationAsPrefill, r"block (\d+) must hold the state after token \d+, from an"),
        (faulty.DenseStride, r"block (\d+)"),
    ],
)
def test_the_block_that_is_read_is_one_of_the_table(part, last):
    first, *_, read = lines(part, "ragged")
    table = re.fullmatch(r"\w: hit 0, tokens \d+ to \d+ in this step, table \[(.*)\] in .*", first)
    assert re.search(last, read)[1] in table[1].split(", ")


def test_a_failure_after_a_hit_gives_the_hit_and_the_table():
    stepped, chunk = next(
        (stepped, chunk)
        for _, stepped in steps(Named(AWKWARD, scenario="prefix-hit").trial())
        for chunk, history in enumerate(stepped.histories)
        if history.hit
    )

    class DropsTheHitsState(RowStore):
        def _state(self, pages, tensor, token):
            same = (self._step.starts, self._step.ends) == (stepped.step.starts, stepped.step.ends)
            return super()._state(pages, tensor, token) * (not same or token.chunk != chunk)

    hit, table = stepped.histories[chunk].hit, stepped.step.tables[0][chunk].tolist()
    first, *_, read = lines(DropsTheHitsState, "prefix-hit")
    assert first.startswith(f"{stepped.chunks[chunk].request}: hit {hit}, tokens {hit} to ")
    assert first.endswith(f"table {table} in group 0 (state, blocks of 4)")
    assert read == f"block {table[0]} must hold the state after token {hit - 1}, from a prefix hit"


def test_wrong_arithmetic_names_its_input_and_its_token():
    class IgnoresSinks(RowStore):
        def attend(self, queries, readings, scale, sinks=None, value_dim=None):
            return super().attend(queries, readings, scale, None, value_dim)

    checks = catalogue(candidate(IgnoresSinks), Settings((), levels=("store",)))
    with pytest.raises(Mismatch) as failure:
        next(check for check in checks if check.case == "extreme/store/arithmetic").run()
    given, token, request = failure.value.finding.changes
    assert given == "[:, 0] was given logits of 0 ± 30, and a sink of 0"
    assert token == "that is token 0 of a"
    assert request.startswith("a: hit 0, tokens 0 to 33 in this step, table [")
