"""A served store answers `bad_input` to what the contract does not allow, whatever its backend."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import zeros

from multikv_conformance.backends.candidate import REFERENCE, Candidate, Completed
from multikv_conformance.backends.protocol.messages import in_full, step_json
from multikv_conformance.backends.protocol.server import Server
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.runner.named import Named
from multikv_contract import Chunk
from multikv_optimized import OptimizedBackend


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


# Paged slot 0 has 2 heads of 8 + 4, 1 a row of 12 for 2 tokens, and 2 a latent of 8.
KEYS = zeros(3, 2, 4)
RIGHT = {
    "write": {"slot": 0, "rows": zeros(3, 24)},
    "pool": {"slot": 0, "ratio": 2, "overlap": True, "again": 0}
    | {"rows": zeros(3, 24), "bias": zeros(2, 12)},
    "select": {"slot": 1, "k": 2, "queries": zeros(3, 2, 12), "weights": zeros(3, 2)},
    "attend": {"slots": [0], "scale": 1, "queries": zeros(3, 4, 8), "sinks": zeros(4)}
    | {"rows.0": ints([0], [1], [2]), "counts.0": ints(1, 1, 1)},
    "taps": {"slot": 0, "tensor": 0, "values": zeros(3, 8)},
    "convolve": {"slot": 0, "tensor": 0, "silu": True}
    | {"values": zeros(3, 8), "weight": zeros(8, 4), "bias": zeros(8)},
    "delta": {"slot": 0, "tensor": 1, "queries": KEYS, "keys": KEYS, "log_decay": KEYS}
    | {"values": zeros(3, 2, 6), "beta": zeros(3, 2)},
}


@pytest.fixture(params=["reference", "numba"])
def ask(request, tmp_path):
    """Sends a request to a store that has begun a step of 3 tokens, and returns its error."""
    backend = REFERENCE if request.param == "reference" else OptimizedBackend("numba")
    server = Server(Candidate(Completed(backend, "served"), ("--backend", "served")))
    trial = Named(AWKWARD, scenario="short").trial()
    allocator = REFERENCE.allocator(trial.plan, trial.case.options)
    allocator.admit("a", (1, 2, 3))
    (tmp_path / "pool").write_bytes(bytes(trial.case.options.memory_bytes))
    planned = {"topology": in_full(AWKWARD), "plan": in_full(trial.plan)}
    step = step_json(allocator.step([Chunk("a", (1, 2, 3))]))
    right = RIGHT | {"store": planned | {"memory": str(tmp_path / "pool")}, "begin": {"step": step}}

    def ask(op, changes):
        fields = {"step": step | changes} if op == "begin" else right[op] | changes
        fields = {name: value for name, value in fields.items() if value is not None}
        tensors = {n: fields.pop(n).clone() for n in list(fields) if torch.is_tensor(fields[n])}
        save_file(tensors, tmp_path / "in")
        fields |= {
            "id": 1,
            "op": op,
            "input": str(tmp_path / "in"),
            "output": str(tmp_path / "out"),
        }
        return json.loads(server.answer(json.dumps(fields).encode())).get("error")

    assert (ask("store", {}), ask("begin", {})) == (None, None)
    return ask


@pytest.mark.parametrize("op", RIGHT)
def test_each_tensor_is_refused_in_each_wrong_form(ask, op):
    assert ask(op, {}) is None
    for name, right in RIGHT[op].items():
        if not torch.is_tensor(right):
            continue
        for wrong in (torch.cat([right] * 100), right[:0], right[None], right[0], right.double()):
            error = ask(op, {name: wrong})
            got = f"{str(wrong.dtype).removeprefix('torch.')} {list(wrong.shape)}"
            assert error["code"] == "bad_input"
            assert error["message"].startswith(f"{name}: expected ")
            assert error["message"].endswith(f", got {got}")
    assert ask(op, {}) is None


POOLED = {"slot": None, "tokens_per_row": 1}
LATENT = {"slots": [2], "rows.0": None, "counts.0": None}


@pytest.mark.parametrize(
    ("op", "changes", "words"),
    [
        ("write", {"rows": zeros(3, 23)}, "rows: expected float32 or bfloat16 [3, 24], got"),
        ("write", {"slot": 1, "rows": zeros(3, 12)}, "rows: expected float32 or uint8 [1, 12]"),
        ("pool", {"bias": zeros(2, 14)}, "bias: expected float32 [2, a multiple of 2 up to 12]"),
        ("pool", {"bias": zeros(2, 3)}, "bias: expected"),
        ("pool", {"bias": None}, "the tensor bias is missing"),
        ("pool", {"ratio": 2**40}, "ratio: expected at most"),
        (
            "select",
            {"queries": zeros(3, 2, 13)},
            "queries: expected float32 [3, 1 or more, 1 to 12",
        ),
        ("select", {"weights": zeros(3, 3)}, "weights: expected float32 [3, 2]"),
        ("select", {"k": 0}, "k: expected a whole number from 1"),
        ("select", POOLED | {"keys": zeros(2, 12)}, "keys: expected float32 [3, 1 or more]"),
        (
            "attend",
            {"queries": zeros(300, 4, 8)},
            "[3, a multiple of 2, 8], got float32 [300, 4, 8]",
        ),
        ("attend", {"queries": zeros(3, 3, 8)}, "queries: expected"),
        ("attend", {"slots": [0, 1]}, "[3, 1 or more, 12], got float32 [3, 4, 8]"),
        ("attend", {"slots": []}, "slots: expected a slot or more"),
        ("attend", LATENT | {"value_dim": 9}, "value_dim: expected at most 8"),
        ("attend", {"rows.0": None}, "the tensor rows.0 is missing"),
        ("attend", {"counts.0": ints(1, 2, 1)}, "counts.0[1]: expected 0 to 1, got 2"),
        ("attend", {"rows.0": ints([0], [2], [2])}, "rows.0[1]: expected visible rows"),
        ("taps", {"tensor": 3}, "tensor: expected at most 2"),
        ("convolve", {"tensor": 2}, "tensor: expected a tensor of floats"),
        ("begin", {"padding": -1}, "step.padding: expected a whole number from 0"),
        ("begin", {"padding": 2**40}, "step.padding: expected at most"),
        ("delta", {"tensor": 0}, "tensor: expected a tensor of [heads, key_dim, value_dim]"),
        ("delta", {"log_decay": zeros(3, 2, 2)}, "log_decay: expected float32 [3, 2, 4]"),
        ("begin", {"starts": [], "ends": []}, "step.starts: expected a chunk or more"),
        ("begin", {"ends": [3, 3]}, "step.ends: expected 1 items, got 2"),
        ("begin", {"starts": [3]}, "step.ends[0]: expected more than its start, 3, got 3"),
        ("begin", {"ends": [2]}, "step.slots[0]: expected 2 items, got 3"),
        ("begin", {"tables": [[[1]]]}, "step.tables: expected 5 items, got 1"),
        ("begin", {"tables": [[[]]] * 5}, "step.tables[0]: expected [1, 1 or more], got [1, 0]"),
        ("begin", {"tables": [[[10**6]]] * 5}, "step.tables[0]: expected blocks below"),
        ("begin", {"slots": [[10**9] * 3] * 5}, "step.slots[0]: expected slots below"),
        ("begin", {"copies": [[5, 1, 2]]}, "step.copies[0]: expected a group below 5, got 5"),
        ("begin", {"copies": [[0, 1, 10**6]]}, "step.copies[0]: expected blocks below"),
    ],
)
def test_what_does_not_fit_is_named(ask, op, changes, words):
    error = ask(op, changes)
    assert (error["code"], words in error["message"]) == ("bad_input", True), error


def test_padding_lengthens_what_runs_over_tokens_and_selects_nothing(ask):
    assert ask("begin", {"padding": 2}) is None
    assert "[5, 8], got float32 [3, 8]" in ask("convolve", {})["message"]
    assert ask("write", {"slot": 1, "rows": zeros(3, 12)}) is None
    longer = {"queries": zeros(5, 4, 8), "rows.0": ints(*[[0]] * 5)}
    assert ask("attend", longer | {"counts.0": ints(1, 1, 1, 0, 0)}) is None
    error = ask("attend", longer | {"counts.0": ints(1, 1, 1, 0, 1)})
    assert error["message"] == "counts.0: expected 0 for the step's padding"


def test_a_pool_must_hold_its_plan(ask, tmp_path):
    (tmp_path / "small").write_bytes(b"x")
    error = ask("store", {"memory": str(tmp_path / "small")})
    assert error["message"].startswith("memory: has 1 bytes, and the last page of ")


def test_a_new_store_has_no_step(ask):
    assert ask("store", {}) is None
    assert ask("write", {})["message"] == "op: must follow a request with the op begin"


def test_an_unknown_slot_is_an_unknown_cache(ask):
    assert {ask(op, {"slot": 9})["code"] for op in ("write", "taps")} == {"unknown_cache"}


@pytest.mark.parametrize("ask", ["reference"], indirect=True)
def test_the_reference_declines_to_join_rows_of_different_forms(ask):
    assert ask("attend", {"slots": [0, 2]})["code"] == "unsupported"
