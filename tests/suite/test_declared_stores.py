"""A store is judged by what it declares, and the reference serves what it does not."""

from pathlib import Path

import declared_stores as stores
import pytest
import torch

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.faults import FAULTS
from multikv_conformance.reports.terminal import suite_report
from multikv_conformance.suite.selection import Selection
from multikv_conformance.suite.settings import Settings
from multikv_conformance.traits import PLAIN, Traits
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.standing import verdict
from multikv_contract import BadInput, LatentCache, RowPart
from multikv_reference import ReferenceBackend
from multikv_reference.rows import decode, encode
from multikv_reference.store import RowStore

MIXED = "awkward/store/mixed-published-block"
NUMBERS = [f"{row}/store/arithmetic" for row in ("awkward", "wide", "extreme")]
FORWARD = "gemma-miniature/forward/short-*", "glm-ring/forward/short-*"
EXAMPLE = Path(__file__).parents[2] / "examples" / "python" / "kernel.py"


def judged(part, *cases):
    """Up to the first failure."""
    candidate = Candidate(Completed(part, "mine"), ("--backend", "mine"))
    selection, results = Selection([candidate], Settings((), cases=cases)), []
    for check in selection.checks:
        results.append(check.result("exact", shrinks=False))
        if results[-1].finding:
            break
    return Run(results, {}, [], 0, selection.scopes())


def backend(store, **declared):
    return type("Backend", (), {"store": store, **declared})()


def finding(part, *cases):
    found = judged(part, *cases).results[-1].finding
    assert found is not None
    return found


@pytest.mark.parametrize(
    ("layout", "word", "hint"),
    [
        ({"axes": 3}, "value_major", "last two axes swapped"),
        ({"axes": 2}, "history_major", "last two axes swapped"),
        ({"rows": True}, "head_major", "where a head_major page has it"),
    ],
)
def test_a_layout_passes_only_where_it_is_declared(layout, word, hint):
    assert hint in str(finding(backend(stores.always(**layout)), MIXED))
    assert verdict(judged(backend(stores.always(**layout), page_layouts=[word]), MIXED)) == "passed"
    assert finding(backend(stores.always(), page_layouts=[word]), MIXED)


def test_a_store_that_declares_two_layouts_gets_both():
    both = ("key_major", "value_major")
    for axes in (0, 3):
        assert finding(
            backend(stores.always(axes=axes), page_layouts=both), MIXED, "*/store/short*"
        )


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_attention_passes_at_its_declared_precision(precision):
    store = stores.in_16_bits(dtype=getattr(torch, precision))
    run = judged(backend(store, precision=precision), MIXED, *NUMBERS, *FORWARD)
    assert verdict(run) == "passed", [result.finding for result in run.results]
    assert finding(backend(store), MIXED, *NUMBERS)


def test_the_precision_cache_holds_a_float32_cache_to_float32():
    assert finding(backend(stores.in_16_bits(), precision="cache"), "wide/store/arithmetic")


@pytest.mark.parametrize(
    "fault", [f for f in FAULTS.values() if f.part.startswith("store.")], ids=lambda f: f.id
)
def test_the_listed_faults_are_caught_in_bfloat16(fault):
    part = backend(stores.in_16_bits(fault.load()), precision="bfloat16")
    cases = "far-apart/store", "promoted/store", "awkward/store/*-published-block"
    assert finding(part, *cases).subject != "error"


@pytest.mark.parametrize("case", ["awkward/store/arithmetic", FORWARD[0]])
def test_a_wrong_scale_is_caught_in_bfloat16(case):
    found = finding(backend(stores.in_16_bits(stores.WrongScale), precision="bfloat16"), case)
    assert found.difference.startswith("attend")


def test_the_reference_serves_the_rest_and_the_report_says_so():
    run = judged(backend(stores.OnlyAttends), MIXED, "awkward/store/overlapping-pages", *FORWARD)
    report = suite_report(run)
    assert verdict(run) == "passed, with gaps"
    assert "calls of attend: it reads no selection" in report
    assert "its share of the calls at store: attend 50% of" in report
    assert "its share of the calls at forward: attend" in report
    assert "write 0% of" in report
    assert "its kernels: softmax_kernel" in report


@pytest.mark.parametrize("case", [MIXED, FORWARD[0]])
def test_a_failure_names_the_kernel(case):
    assert "attend by softmax_kernel" in finding(backend(stores.AttendsBadly), case).changes[0]


@pytest.mark.parametrize("store", [stores.RefusesAll, stores.Misspelt])
def test_a_store_that_serves_nothing_is_inconclusive(store):
    assert (
        verdict(judged(backend(store), MIXED, "*/store/wrong-slots", FORWARD[0])) == "inconclusive"
    )


@pytest.mark.parametrize(
    ("store", "feature", "case"),
    [(stores.PaddingWrites, "padding", MIXED), (stores.LeavesScales, "parts", "*/store/fork-*")],
)
def test_a_feature_is_tried_only_where_it_is_declared(store, feature, case):
    assert verdict(judged(backend(store), case)) == "passed"
    assert finding(backend(store, features=[feature]), case).subject != "error"


@pytest.mark.parametrize(
    ("store", "case"),
    [(stores.DropsBias, "awkward/store/arithmetic"), (stores.FlipsWeight, MIXED)],
)
def test_a_fused_convolution_is_judged(store, case):
    assert finding(backend(store), case).difference.startswith("convolve")


def test_a_backend_that_replaces_the_store_inherits_no_declaration():
    class Mine(ReferenceBackend):
        store = RowStore

    class Renamed(ReferenceBackend):
        name = "renamed"

    assert Traits.of(Mine()) == PLAIN != Traits.of(Renamed())


def test_a_misspelt_declaration_is_a_gap():
    report = suite_report(judged(backend(RowStore, precision="bf16"), MIXED))
    assert "gap: 'bf16' in its precision means nothing" in report


def test_the_example_is_short_and_passes():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton compiles in this process")
    from examples.python.kernel import Mine

    assert len(EXAMPLE.read_text("utf-8").splitlines()) < 50
    report = suite_report(run := judged(Mine(), MIXED, "far-apart", "glm-ring/forward/fork-*"))
    assert verdict(run) == "passed, with gaps"
    assert "its kernels: scatter" in report


def latent(*parts, **fields):
    named = {"name": "c", "layer": 0, "block_tokens": 4, "dtype": "bfloat16", "row_bytes": 64}
    return LatentCache(**named | {"dim": sum(p.dim for p in parts), "parts": parts} | fields)


def test_the_bytes_of_a_row_with_parts():
    scaled = RowPart(dim=2, dtype="float8_e4m3fn", scale_group=2)
    plain, row = RowPart(dim=1, dtype="bfloat16"), torch.tensor([896.0, -2.0, 1.0])
    numbers, two, one = [0x7E, 0xB8], [0, 0, 0, 0x40], [0x80, 0x3F]  # 448 and -1; 2.0; 1.0
    for fields, data in ({}, numbers + two + one), ({"scales_last": True}, numbers + one + two):
        cache = latent(scaled, plain, **fields)
        assert encode(cache, row).tolist() == data
        assert torch.equal(decode(cache, torch.tensor(data, dtype=torch.uint8)), row)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: RowPart(dim=4, dtype="int8", scale_group=4), "scale_group"),
        (lambda: RowPart(dim=4, dtype="float8_e5m2", scale_group=3), "scale_group"),
        (lambda: RowPart(dim=4, dtype="float8_e5m2", scale="exponent"), "scale"),
        (lambda: latent(RowPart(dim=4, dtype="int8"), dim=5), "parts"),
        (lambda: latent(RowPart(dim=4, dtype="int8"), row_bytes=None), "row_bytes"),
        (lambda: latent(RowPart(dim=4, dtype="int8"), scales_last=True), "scales_last"),
    ],
)
def test_parts_that_do_not_fit_are_refused(make, field):
    with pytest.raises(BadInput) as error:
        make()
    assert error.value.field == field
