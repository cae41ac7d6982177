"""Choosing a path; threads and other CPUs; and the compile check."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from twins import Twins, kv, state

from multikv_contract import BadInput, Chunk, Options, Pooling, Reading, Unsupported
from multikv_optimized import DecodeGraph, OptimizedBackend, paths


def python(*arguments, **variables):
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_planning_imports_no_array_library():
    code = """
import sys
from multikv_contract import LatentCache, Options, Topology
from multikv_optimized import OptimizedBackend
cache = LatentCache(name="c", layer=0, block_tokens=1, dtype="uint8", dim=1)
topology, backend = Topology(name="t", caches=(cache,)), OptimizedBackend()
plan = backend.plan(topology, Options(policy="vllm", layout="block", memory_bytes=9, max_len=1))
print(backend.index(topology, plan).size, {"torch", "numpy", "numba", "triton"} & set(sys.modules))
"""
    assert python("-c", code) == "1 set()\n"


def test_a_triton_in_the_other_mode_is_a_clear_error():
    pytest.importorskip("triton")
    code = """
import triton
from multikv_contract import Unsupported
from multikv_optimized import OptimizedBackend
try:
    OptimizedBackend("interpreter")
except Unsupported as error:
    print(error)
"""
    assert "triton was imported before TRITON_INTERPRET=1 was set" in python("-c", code)


def test_without_kernels_the_store_says_why(monkeypatch):
    monkeypatch.setattr(paths, "find_spec", lambda _: None)
    with pytest.raises(Unsupported, match="numba is not installed; triton is not installed"):
        OptimizedBackend().store(None, None, None, None)
    with pytest.raises(BadInput, match="did you mean 'numba'"):
        OptimizedBackend("numbah")


def test_a_gpu_that_is_too_old_is_refused_by_name(monkeypatch):
    pytest.importorskip("triton")
    gpus = [SimpleNamespace(name="Tesla T4", major=7, minor=5)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(paths, "_wrong_mode", lambda interpreted: None)
    reason = "cuda:0 (Tesla T4) has compute capability 7.5, and the kernels need 8.0"
    assert (paths.obstacle("cuda"), paths.obstacle("interpreter")) == (reason, None)

    gpus.append(SimpleNamespace(name="A100", major=8, minor=0))
    assert paths.best_path() == "cuda"
    memory = SimpleNamespace(is_cuda=True, device=torch.device("cuda:0"))
    plan = SimpleNamespace(groups=[SimpleNamespace(shards=None)])
    with pytest.raises(Unsupported, match=r"cuda:0 \(Tesla T4\) has compute capability 7\.5"):
        OptimizedBackend().store(None, plan, None, memory)


@pytest.mark.parametrize("name", ["glm-miniature", "qwen-miniature", "deepseek-miniature"])
def test_a_decode_on_a_second_gpu_is_captured_there_and_never_waits(name, monkeypatch):
    """The stand-in refuses a launch whose tensors are not on the current device."""
    pytest.importorskip("triton")
    pytest.importorskip("transformers", "5.27")
    from gpu.standin.backend import StandIn, queueing

    from multikv_models.forward.model import MiniatureModel
    from multikv_models.miniatures import MINIATURES

    topology, model = MINIATURES[name].topology, MiniatureModel(MINIATURES[name])
    graph, streams = Mock(), []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: torch.cuda.current_device())

    @contextmanager
    def capture(_, stream):
        streams.append(stream)
        with patch("multikv_optimized.kernels.gpu.staging.capturing", lambda: True):
            yield

    def zero_results(launch):
        for result in set(launch.kernel.writes) - {"data", "slots"}:
            launch.arguments[result].zero_()

    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(StandIn, "listeners", [zero_results])
    options = Options(policy="published", layout="pools", memory_bytes=1 << 18, max_len=48)
    with closing(StandIn()) as backend:
        plan = backend.plan(topology, options)
        allocator, index = backend.allocator(plan, options), backend.index(topology, plan)
        pool = torch.empty(options.memory_bytes, dtype=torch.uint8, device="cuda:1")
        store = OptimizedBackend.store(backend, topology, plan, index, pool)
        tokens = torch.zeros(2, 1, dtype=torch.int64, device="cuda:1")
        model.to("cuda:1")
        allocator.admit("a", [5])
        step = allocator.step([Chunk("a", (5,))])
        with queueing("a decode"):
            decode = DecodeGraph(
                store, lambda at: model.decode(tokens, at, 48, index, store), requests=2, longest=48
            )
            store.begin(step)
            logits = decode.replay()
        assert (streams, graph.replay.call_count, str(logits.device)) == ([1], 1, "cuda:1")
        assert torch.cuda.current_device() == 0


def test_threads_share_every_operation(numba_backend, monkeypatch):
    from multikv_optimized.kernels.cpu import launch

    monkeypatch.setattr(launch, "workers_for", lambda _: 3)
    recurrent = state(((700, 2), "float32"), ((5, 8, 40), "float32"), ((700, 2), "float32"))
    twins = Twins(numba_backend, kv(keep="window", span=60), recurrent, max_len=256)
    slot, states = twins.slot("kv"), twins.slot("state")
    for tokens in twins.steps(({"a": 130, "b": 2}, {"a": 1, "b": 1}, {"b": 7, "a": 3})):
        rows = twins.new_rows("kv")
        twins.call("pool", slot, rows, Pooling(3, torch.randn(3, 9), again=4))
        twins.fill("kv", rows)
        chosen = twins.call("select", slot, torch.randn(tokens, 32, 9), torch.rand(tokens, 32), 5)
        twins.call(
            "attend", torch.randn(tokens, 4, 17), [Reading(slot), Reading(slot, chosen)], 0.3
        )
        twins.call("taps", states, 0, torch.randn(tokens, 700))
        twins.call("convolve", states, 2, torch.randn(tokens, 700), torch.randn(700, 3))
        vectors = [torch.randn(tokens, 5, dim) / 3 for dim in (8, 8, 40)]
        twins.call("delta", states, 1, *vectors, -torch.rand(tokens, 5, 8), torch.rand(tokens, 5))
        if tokens > 100:
            twins.allocator.fork("a", "sharer")


@pytest.mark.usefixtures("numba_backend")
def test_a_cpu_without_vector_extensions_converts_alike_and_caches_its_code(tmp_path):
    tests = Path(__file__).with_name("test_kernel_rows.py")
    arguments = "-m", "pytest", "-p", "no:cacheprovider", tests, "-k", "every_tie and numba"
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": ""}
    assert "4 passed" in python(*arguments, **plain, XDG_CACHE_HOME=str(tmp_path))
    assert list(tmp_path.glob("multikv/numba-*/*/rows.write-*.nbc"))
    assert not list(Path(paths.__file__).parent.rglob("*.nbc"))


@pytest.mark.usefixtures("numba_backend")
def test_attention_on_a_cpu_with_eight_lanes():
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("without AVX-512, every other test has eight lanes")
    tests = Path(__file__).with_name("test_kernel_attention.py")
    arguments = "-m", "pytest", "-p", "no:cacheprovider", tests, "-k", "numba and attend or band"
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    assert "skipped" not in python(*arguments, **haswell)


def test_the_compile_check_finds_each_kind_of_fault(tmp_path):
    pytest.importorskip("triton")
    pytest.importorskip("rich")
    (tmp_path / "faulty.py").write_text("""
import torch, triton.language as tl
from multikv_optimized.kernels.gpu.runtime import kernel

@kernel(writes="out")
def product(out, given, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    side, depth = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    left = tl.load(given + side[:, None] * DEPTH + depth[None, :])
    tl.store(out + side[:, None] * SIDE + side[None, :], tl.dot(left, tl.trans(left)))

def run(backend):
    for side in 16, 3:
        product(1, out=torch.empty(1), given=torch.empty(1).half(), SIDE=side, DEPTH=16)
""")
    code = f"""
import sys
sys.path.append({str(tmp_path)!r})
from multikv_optimized.kernels import compile
print(compile.Build(80, shared=170_000).fault, compile.Build(90, spilled=8).fault)
try:
    compile.main(["faulty:run"])
except SystemExit as stop:
    print("status", stop.code)
"""
    output = python("-c", code, TRITON_CACHE_DIR=str(tmp_path))
    assert "needs 170000 bytes of shared memory, and there are 166912 spills 8 bytes" in output
    assert output.count("does not compile") == 3
    assert output.endswith("2 specializations, 3 faults\nstatus 1\n")
