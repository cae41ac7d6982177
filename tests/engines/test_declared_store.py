"""What an engine declares about its store, and a served store that lacks some of its methods."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load, save

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.judges.relay import OPERATIONS
from multikv_conformance.runner.named import Named
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Unsupported
from multikv_models.miniatures import MINIATURES
from multikv_optimized import OptimizedBackend

UNDECLARED = {"features": [], "precision": None, "page_layouts": None}
NEW_WORDS = ("padding", "convolve", "head_major", "transposed", "parts", "scales_last")


def short(name="glm-miniature"):
    return Named(MINIATURES[name].topology, scenario="short", miniature=name)


def only(*methods, **declared):
    """A backend whose store has just these methods of the optimized one's."""

    def store(topology, plan, index, memory):
        whole = OptimizedBackend("numba").store(
            topology, plan, REFERENCE.index(topology, plan), memory
        )
        if "begin" not in methods:  # it learns of each step from the index, and copies nothing
            attach = index.attach
            index.attach = lambda step: (attach(step), whole.begin(replace(step, copies=())))
        return SimpleNamespace(**{name: getattr(whole, name) for name in methods})

    return SimpleNamespace(store=store, **declared)


def test_declarations_pass_through(served):
    declared = {"precision": "cache", "page_layouts": ("head_major",), "features": ("parts",)}
    engine = served(only("begin", **declared)).backend.part
    assert {name: getattr(engine, name) for name in declared} == declared
    assert (engine.runs_models, engine.levels) == (False, ("store", "forward"))
    plain = served(REFERENCE).backend.part
    assert (plain.precision, plain.page_layouts, plain.features) == ("float32", (), ())


@pytest.mark.parametrize(("hello", "new"), [({}, NEW_WORDS[:4]), (UNDECLARED, ())])
def test_an_engine_gets_only_what_it_declares(served, hello, new):
    requests = []
    candidate = served(OptimizedBackend("numba"), lambda r, _: requests.append(r), **hello)
    for named in short(), Named(AWKWARD, scenario="short"), short("qwen-miniature"):
        named.trial(candidate).run("store")
    assert tuple(word for word in NEW_WORDS if f"'{word}'" in str(requests)) == new
    assert all(r["step"].get("padding") != 0 for r in requests if r["op"] == "begin")


@pytest.mark.parametrize("methods", [("begin", "taps"), ("convolve", "write")])
def test_the_reference_serves_what_a_served_store_lacks(served, methods):
    codes, copies = {}, []

    def note(request, answer):
        codes[request["op"]] = answer.get("error", {}).get("code")
        copies.extend(request.get("step", {}).get("copies", ()))

    candidate = served(only(*methods), note)
    Named(AWKWARD, scenario="fork").trial(candidate).run("store")
    short().trial(candidate).run("forward")
    assert copies
    assert ("convolve" in codes) == ("convolve" in methods)
    for op in codes.keys() & OPERATIONS:
        assert codes[op] == (None if op in methods else "unsupported")


def test_a_model_that_only_the_reference_served_is_a_skip(served):
    with pytest.raises(Unsupported, match="the reference served every call"):
        short("deepseek-miniature").trial(served(only("begin", "delta"))).run("forward")


def test_a_narrow_result_needs_a_declared_precision(served):
    def narrow(request, answer):
        if request["op"] in ("attend", "convolve"):
            path = Path(request["output"])
            path.write_bytes(save({"result": load(path.read_bytes())["result"].to(torch.bfloat16)}))

    short().trial(served(REFERENCE, narrow, precision="bfloat16")).run("store")
    with pytest.raises(Mismatch):
        short().trial(served(REFERENCE, narrow)).run("store")
