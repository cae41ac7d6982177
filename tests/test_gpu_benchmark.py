"""The GPU benchmark without a GPU: its lines in the interpreter, its verdicts, and its clock."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import clock
from benchmarks.gpu.cases import KINDS, cases
from benchmarks.gpu.line import Line, measure
from benchmarks.gpu.trial import Case, Trial
from benchmarks.gpu.workers import measure_all
from click.testing import CliRunner

from multikv_optimized import available_paths
from multikv_optimized.store import PoolStore

TINY = cases(tiny=True)
SECOND_OF_EACH_KIND = [[case for case in TINY if case.kind == kind][1] for kind in KINDS]
FLOORS = {"copy": 8e-6, "matmul": 1e-6, "launch": 2e-6}


@pytest.fixture
def interpreter(monkeypatch):
    if reason := available_paths()["interpreter"]:
        pytest.skip(reason)
    monkeypatch.setattr("benchmarks.gpu.peers.find_spec", lambda _: None)


@pytest.mark.parametrize("case", [*SECOND_OF_EACH_KIND, TINY[9]], ids=lambda case: case.work)
def test_a_line_of_each_kind_agrees(interpreter, case):
    line = measure(case, "interpreter", timed=False)
    assert line.failures == []
    assert line.cells()[2] == "agrees"
    assert line.targets == {}


@pytest.mark.parametrize("kind", ["sparse", "delta", "select", "rows"])
def test_a_wrong_kernel_fails_its_line(interpreter, monkeypatch, kind):
    attend, delta, select = PoolStore.attend, PoolStore.delta, PoolStore.select

    def forgetful(store, *arguments):
        state = store._state(*arguments[:2]).data
        before, result = state.clone(), delta(store, *arguments)
        state.copy_(before)
        return result

    def dense(store, queries, readings, *arguments, **named):
        return attend(store, queries, [replace(readings[0], selection=None)], *arguments, **named)

    monkeypatch.setattr(PoolStore, "attend", dense)
    monkeypatch.setattr(PoolStore, "delta", forgetful)
    monkeypatch.setattr(PoolStore, "select", lambda s, keys, q, w, k: select(s, keys, q, -w, k))
    if kind == "rows":
        monkeypatch.setattr(PoolStore, "write", lambda *_: None)
    line = measure(next(case for case in TINY if case.kind == kind), "interpreter", timed=False)
    assert line.failures[-1].startswith("Ours, float32: the results differ by")
    assert line.cells()[-1] == "FAILED"


def test_every_real_line_has_a_tiny_one():
    real = cases(tiny=False)
    assert [(case.kind, case.model) for case in real] == [(case.kind, case.model) for case in TINY]
    assert len({case.work for case in real}) == len(real)
    for kind in {*KINDS} - {"rows"}:
        assert {case.size.split()[0] for case in real if case.kind == kind} == {"1", "8", "64"}


def _trial(how, path):
    if how == "dies":
        os._exit(1)
    ours = {"Ours, float32": lambda: partial(torch.ones, 1)}
    return Trial(torch.ones(1), ours | {"vLLM": lambda: partial(torch.ones, how)}, 1)


def test_a_line_that_dies_or_raises_loses_no_other():
    given, lines = (
        [Case("rows", "m", str(how), partial(_trial, how)) for how in ("dies", 1, -1)],
        [],
    )
    measure_all(given, "interpreter", 1, lines.append, timed=False)
    died, passed, raised = lines
    assert died.failures == ["it crashed, or took over 300 s"]
    assert (passed.failures, passed.cells()[2:4]) == ([], ["agrees", "agrees"])
    assert raised.failures[0].startswith("vLLM: RuntimeError")
    assert raised.cells()[2:4] == ["agrees", "FAILED"]
    assert command.verdict(lines, 3) == "failed: 1 passed and 2 failed, of 3 lines"
    assert command.verdict([passed], 3).startswith("unfinished: 1 passed")


def test_targets_are_judged_in_the_peers_precision():
    seconds = {"Ours, 16-bit": 11e-6, "Ours, float32": 20e-6, "vLLM": 12e-6, "torch": 10e-6}
    line = Line(TINY[0], seconds, FLOORS)
    times = ["11 µs", "20 µs", "12 µs (0.92)", "10 µs (1.10)", "copy: 8 µs (73%)"]
    assert line.cells()[1:] == [*times, "vLLM met, torch missed, floor missed"]
    assert replace(line, floors=FLOORS | {"copy": 9e-6}).targets["floor"]
    assert "floor" not in replace(line, floors=FLOORS | {"matmul": 9e-6}).targets
    wrong = Line(TINY[0], {"Ours, float32": 9e-6}, FLOORS, failures=["Ours, 16-bit: it differs"])
    assert wrong.cells()[1:] == ["FAILED", "9 µs", "", "", "", "FAILED"]
    alone = Line(TINY[0], {"Ours, 16-bit": 9e-6}, FLOORS, skipped={"vLLM": "it is absent"})
    assert alone.targets == {"floor": True}
    assert command.markdown("Here.", [alone], 1).split("\n\n")[2:] == [
        "Skipped vLLM in 1 of the lines: it is absent.",
        "passed, with gaps: 1 passed and 0 failed, of 1 lines; 1 of 1 targets met",
    ]


def test_the_clock_times_replays_and_not_the_flush(monkeypatch):
    """On a GPU where a flush takes 1 s, and the replay of the n-th graph n ms."""
    now, graphs = [0.0], []

    class Event:
        def __init__(self, enable_timing): ...

        def record(self):
            self.time = now[-1]

        def elapsed_time(self, end):
            return end.time - self.time

    class Graph:
        def replay(self):
            now.append(now[-1] + 1 + graphs.index(self))

    class Ballast(torch.Tensor):
        def sum(self):
            now.append(now[-1] + 1000)

    @contextmanager
    def capture(graph):
        yield graphs.append(graph)

    fakes = {"Event": Event, "CUDAGraph": Graph, "graph": capture, "synchronize": lambda: None}
    monkeypatch.setattr(clock, "torch", SimpleNamespace(cuda=SimpleNamespace(**fakes)))
    monkeypatch.setattr(clock, "_ballast", lambda: torch.ones(100).as_subclass(Ballast))
    monkeypatch.setattr(clock, "_MATRIX", 10)
    monkeypatch.setattr(clock, "_rates", clock._rates.__wrapped__)
    line = measure(Case("rows", "m", "1", partial(_trial, 1)), "cuda", timed=True)
    assert line.seconds == {"Ours, float32": 1e-3, "vLLM": 2e-3}
    assert line.floors == {"copy": 3e-3 / 800, "matmul": 0, "launch": 5e-3}
    assert now[-1] // 1000 == 5 * clock._ROUNDS


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--rehearse --write", "must time every line"),
        ("decode --write", "must time every line"),
        ("-n2", "needs the GPU alone"),
        ("--shard 0/2", "is not I/N"),
        ("--shard 900/900", "leaves no line"),
        ("--rehearse --save /dev/null/figures.md", "cannot be written"),
        ("", "there is no GPU"),
    ],
)
def test_refusals(interpreter, arguments, words):
    done = CliRunner().invoke(command.main, arguments.split(), catch_exceptions=False)
    assert done.exit_code
    assert words in done.output


def test_the_cpus_command_fills_the_gpus_page_on_a_gpu(monkeypatch, tmp_path):
    from benchmarks import __main__ as released

    def timed(chosen, path, workers, keep, timed):
        for case in chosen:
            keep(Line(case, {"Ours, float32": 1e-5}, FLOORS))

    page = tmp_path / "gpu.md"
    page.write_bytes(command.PAGE.read_bytes())
    monkeypatch.setattr(released, "OptimizedBackend", lambda *_: SimpleNamespace(path="cuda"))
    monkeypatch.setattr(command.figures, "hardware", lambda device: device)
    for name, value in {"PAGE": page, "obstacle": lambda _: None, "measure_all": timed}.items():
        monkeypatch.setattr(command, name, value)
    assert CliRunner().invoke(released.main, ["--write"], catch_exceptions=False).exit_code == 0
    assert "<!-- cuda figures -->\nMeasured on cuda." in page.read_text("utf-8")
    assert page.read_text("utf-8").count("| 10 µs |") == len(TINY)


def test_it_and_the_kernels_tests_start_without_the_suites_requirements():
    absent = dict.fromkeys(["pydantic", "transformers", "rich", "numba", "hypothesis"])
    script = f"import sys; sys.modules |= {absent}; import benchmarks.__main__, pytest; "
    script += "sys.exit(pytest.main(['--collect-only', '-qq', 'tests/kernels']))"
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.call([sys.executable, "-c", script], cwd=command.ROOT, env=environment) == 0
