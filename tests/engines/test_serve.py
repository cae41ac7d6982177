"""All five levels through the protocol.

A process that runs models takes seconds to start, so most of these put the server in this one.
"""

import json
import shlex
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch
from engine_runs import GLM, MULTIKV, in_process
from safetensors.torch import load, save

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.topologies import AWKWARD, FAR_APART
from multikv_conformance.faults import faulty_backend
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.replay import steps
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import LEVELS, FlatIndex
from multikv_models.miniatures import MINIATURES
from multikv_optimized import OptimizedBackend
from multikv_reference import ReferenceBackend
from multikv_reference.allocate import ListAllocator
from multikv_reference.index import ScanningIndex
from multikv_reference.store import RowStore


def short(name):
    return Named(MINIATURES[name].topology, scenario="short", miniature=name)


def finding(named, candidate, level):
    with pytest.raises(Mismatch) as failure:
        named.trial(candidate).run(level)
    return failure.value.finding


def test_the_reference_passes_five_levels_in_another_process():
    command = shlex.join([*MULTIKV, "serve", "--backend", "reference"])
    with closing(load_candidate(("--exec", command))) as candidate:
        assert candidate.levels == list(LEVELS)
        for level in LEVELS:
            short("glm-miniature").trial(candidate).run(level)
        Named(FAR_APART, scenario="chunked-prefill", requests=1).trial(candidate).run("store")
        exploration = Exploration(candidate, "exact", seed=0)
        assert exploration.life_cycles("allocate", 5, 8).seen["cases"]


def test_the_optimized_backend_passes(served):
    candidate = served(OptimizedBackend("numba"))
    for level in LEVELS[:4]:
        short("glm-miniature").trial(candidate).run(level)


@pytest.mark.parametrize("name", ["glm-miniature", "qwen-ring", "deepseek-miniature"])
def test_a_store_alone_runs_under_our_models(served, name):
    ops = set()
    candidate = served(REFERENCE, lambda request, _: ops.add(request["op"]), levels=["store"])
    short(name).trial(candidate).run("forward")
    assert {"write", "pool", "select", "attend"} <= ops
    assert not {"plan", "index", "step", "model", "forward"} & ops


def test_a_model_alone_gets_weights_and_batches(served):
    requests = []
    candidate = served(REFERENCE, lambda request, _: requests.append(request), levels=["forward"])
    short("glm-miniature").trial(candidate).run("forward")
    assert {request["op"] for request in requests} == {"hello", "model", "begin", "forward"}
    said = {}
    for chunk in (chunk for request in requests for chunk in request.get("chunks", ())):
        assert chunk["past"] == said.get(chunk["request"], [])
        said[chunk["request"]] = chunk["past"] + chunk["tokens"]
    assert said


@pytest.mark.parametrize("device", ["cpu", "cpu:0"], ids=["mapped", "copied"])
def test_both_sides_see_the_same_pool(served, device):
    class Watched(ReferenceBackend):
        def store(self, topology, plan, index, memory):
            self.memory, self.at_first = memory, memory.unique().tolist()
            return RowStore(topology, plan, index, memory)

    backend, trial = Watched(), Named(AWKWARD, scenario="short").trial()
    backend.device, plan = device, trial.plan
    engine = served(backend).backend
    memory = torch.full((trial.case.options.memory_bytes,), 255, dtype=torch.uint8)
    store = engine.store(AWKWARD, plan, engine.index(AWKWARD, plan), memory)
    assert backend.at_first == [255]
    _, stepped = next(steps(trial))
    store.begin(stepped.step)
    memory[-1] = 7
    slot = REFERENCE.index(AWKWARD, plan).resolve("layers.2.ring").paged
    store.write(slot, torch.zeros(len(stepped.step.slots[0]), 8))
    assert memory.unique().tolist() == [0, 7, 255]
    assert memory.equal(backend.memory)


def test_misplaced_rows_are_seen_in_the_engines_pool(served):
    found = finding(short("deepseek-miniature"), served(faulty_backend("F22")), "store")
    assert found.difference.startswith("address of row")


def test_a_truncated_pool_is_a_failure(served):
    def truncate(request, answer):
        if request["op"] == "store":
            Path(request["memory"]).write_bytes(b"")

    found = finding(short("glm-miniature"), served(REFERENCE, truncate), "store")
    assert "truncated the pool" in found.difference


def test_a_scheduled_allocator_gets_its_passes(served):
    class Allocator(ListAllocator):
        def next_pass(self, chunk):
            return min(len(chunk.tokens), 3)

    class Backend:
        allocator, block_ids = Allocator, "own"

    chunks = []
    candidate = served(Backend(), lambda request, _: chunks.extend(request.get("chunks", ())))
    Named(AWKWARD, scenario="whole-prefill").trial(candidate).run("allocate")
    assert max(len(chunk["tokens"]) for chunk in chunks) == 3


def test_an_allocator_is_told_the_topology(served):
    told = []
    candidate = served(ReferenceBackend(), lambda request, _: told.append(request))
    Named(AWKWARD, scenario="short").trial(candidate).run("allocate")
    Exploration(candidate, "exact", seed=0).workloads(1, AWKWARD)
    names = [request["topology"]["name"] for request in told if request["op"] == "allocator"]
    assert names == [AWKWARD.name] * 2


def test_accessors_are_the_engines_own_only_if_it_says_so(served):
    class Index(ScanningIndex):
        def find(self, name):
            return FlatIndex(0) if name == "layers.3.attn" else super().find(name)

    class Backend:
        index = Index

    assert finding(Named(AWKWARD), served(Backend()), "index").subject == "layers.3.attn"
    for features in ([], ["accessors"], ["borrows"]):
        Named(AWKWARD).trial(served(Backend(), features=features)).run("index")


@pytest.mark.parametrize(
    ("op", "key", "wrong", "words"),
    [
        ("admit", "hit", lambda hit: None, "hit: expected a whole number"),
        ("step", "ends", lambda ends: [0] * len(ends), "ends: expected"),
        ("step", "tables", lambda tables: [[[-1]]], "tables[0][0][0]: expected a whole number"),
        ("step", "tables", lambda tables: [[[2**31]]], "expected at most 2147483647"),
        ("step", "slots", lambda slots: slots[::-1], "slot in group 0"),
        ("step", "copies", lambda copies: [[1, 2]], "expected [group, source, target]"),
        ("holdings", "free", lambda free: free[1:], "free: expected 3 items"),
        ("holdings", "free", lambda free: [n - 1 for n in free], "free blocks of pool 0"),
        ("holdings", "tables", lambda tables: {}, "tables.a: expected a list"),
    ],
)
def test_a_wrong_answer_of_an_allocator_is_named(served, op, key, wrong, words):
    def tamper(request, answer):
        if request["op"] == op:
            answer["result"][key] = wrong(answer["result"][key])

    assert (
        words in finding(short("glm-miniature"), served(REFERENCE, tamper), "allocate").difference
    )


@pytest.mark.parametrize(
    ("op", "name", "wrong", "words"),
    [
        ("attend", "result", lambda tensor: tensor + 1, "attend at event"),
        ("attend", "result", torch.Tensor.double, "expected float32"),
        ("select", "counts", lambda tensor: tensor[1:], "counts: expected int32"),
        ("delta", "result", None, "output.safetensors cannot be read"),
        ("forward", "logits", lambda tensor: tensor[:, :1], "logits: expected float32"),
        ("forward", "logits", lambda tensor: tensor + 2e-4, "of token 0"),
    ],
)
def test_a_wrong_tensor_is_named(served, op, name, wrong, words):
    def tamper(request, answer):
        if request["op"] == op:
            path = Path(request["output"])
            tensors = load(path.read_bytes())
            junk = b"junk" if wrong is None else b""
            path.write_bytes(junk or save({**tensors, name: wrong(tensors[name]).contiguous()}))

    level = "forward" if op == "forward" else "store"
    found = finding(short("glm-miniature"), served(REFERENCE, tamper), level)
    assert words in found.difference
    assert ("logits" if op == "forward" else "model.layers.") in found.subject


def test_serve_answers_bad_requests_and_keeps_prints_out_of_its_answers(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import os\nprint('loading')\nos.write(1, b'from C')\n"
        "class Backend:\n    def plan(self, topology, options):\n        raise KeyError('oops')\n"
        "    index = plan\n"
    )
    case = json.loads(GLM.read_text())
    requests = [
        {"op": "hello", "protocol": 1},
        {"op": "hello", "protocol": 2},
        {"op": "plna"},
        {"op": "plan", "topology": case["topology"], "options": {}},
        {"op": "find", "name": "a"},
        {"op": "plan", "topology": case["topology"], "options": case["options"]},
    ]
    lines = [json.dumps({"id": number} | request) for number, request in enumerate(requests)]
    done = subprocess.run(
        [*MULTIKV, "serve", "--backend", "chatty:Backend"],
        input="\n".join([*lines, "junk"]),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    hello, *answers = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, hello["result"]["levels"]) == (0, ["plan", "index", "forward"])
    assert [tuple(answer["error"].values()) for answer in answers] == [
        ("unsupported", "this release speaks protocol 1"),
        ("unsupported", "this engine has no op 'plna'; did you mean 'plan'?"),
        ("bad_input", "options.policy: is missing"),
        ("bad_input", "op: must follow a request with the op index"),
        ("internal", "KeyError: 'oops'"),
        ("bad_input", "is not JSON: Expecting value (column 1)"),
    ]
    assert "loading" in done.stderr


def test_a_backend_that_serve_cannot_load_is_named():
    command = shlex.join([*MULTIKV, "serve", "--backend", "refrence"])
    status, output = in_process("golden", "check", GLM, "--exec", command)
    assert (status, "did you mean 'reference'?" in output) == (1, True)
