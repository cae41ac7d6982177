"""`python -m gpu`: the suite, the kernels' tests and the benchmark, on a GPU, by a deadline.

This process needs only the standard library. The stages get the wheels of gpu-wheels/.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from gpu import carried
from gpu.carried import ROOT, Unready
from gpu.shard import shard
from gpu.stages import PASSES, Schedule, Stage

_MOST_WORKERS = 16  # each holds a CUDA context
_FAILURES = "failures/gpu"  # in the checkout, so that the commands in a log work on any copy of it


def stages(out: Path, path: str, part: str, workers: int) -> list[Stage]:
    """Most important first. Triton's cache on disk gives each stage what the others compiled."""
    python, share = [sys.executable, "-m"], f"--shard={part}"
    check = [
        *python,
        "multikv_cli",
        "check",
        "-v",
        f"-n{workers}",
        share,
        f"--failures={_FAILURES}",
    ]
    others = f"not numba and not {'interpreter' if path == 'cuda' else 'cuda'}"
    tests = [*python, "pytest", "tests/kernels", "-v", "-k", others, f"-n{workers}", share]
    tests += ["-pxdist.plugin", "-pgpu.shard", "-pno:cacheprovider"]
    benchmark = [*python, "benchmarks.gpu", share, *["--rehearse"] * (path != "cuda")]
    agreement = [*benchmark, "--check", f"-n{max(workers // 3, 1)}"]
    timing = [*benchmark, f"--save={out / 'figures.md'}"]
    on_cpu = [*check, "--backend=reference", "--backend=optimized:numba"]
    return [
        Stage("agreement", agreement, "benchmark.log", 0.7, background=True),
        Stage("suite", [*check, f"--backend=optimized:{path}"], "suite.log", 0.5),
        Stage("kernels", tests, "kernels.log", 0.62),
        Stage("16bit", [*check, f"--backend=optimized:{path}:16bit"], "16bit.log", 0.7),
        Stage("benchmark", timing, "benchmark.log", 0.95, alone=True),
        Stage("cpu", on_cpu, "cpu.log"),
    ]


def _options() -> argparse.Namespace:
    names = [stage.name for stage in stages(ROOT, "cuda", "", 1)]
    cores = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    parser = argparse.ArgumentParser("python -m gpu", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(names)}; by default, all")
    add("--out", type=Path, default=ROOT / "gpu-results", help="the folder for the results")
    add("--seconds", type=int, default=570, help="for the whole run (default: %(default)s)")
    add("--shard", default="1/1", metavar="I/N", help="run one part of N of each stage")
    add("-n", "--workers", type=int, default=cores, help="(default: %(default)s)")
    add("--rehearse", action="store_true", help="with no GPU, in Triton's interpreter")
    options = parser.parse_args()
    for name in {*options.stages} - {*names}:
        parser.error(f"STAGE: {name!r} is not one of {', '.join(names)}")
    if min(options.seconds, options.workers) < 1:
        parser.error("--seconds and --workers must be at least 1")
    try:
        shard(options.shard)
    except ValueError as error:
        parser.error(f"--shard: {error}")
    return options


def _machine(path: str, environment: dict[str, str]) -> str:
    command = [sys.executable, "-m", "gpu.probe", path]
    probe = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if probe.returncode:
        raise Unready((probe.stderr.strip() or "torch crashed").splitlines()[-1])
    return probe.stdout.strip().splitlines()[-1]


def _clear(out: Path, logs: set[str]) -> None:
    """An earlier run's files must not pass for this one's."""
    shutil.rmtree(ROOT / _FAILURES, ignore_errors=True)
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in (*logs, "figures.md", "failures.zip"):
            (out / name).unlink(missing_ok=True)
        (out / "summary.md").write_bytes(b"")
    except OSError as error:
        raise Unready(f"--out: {error.filename}: {error.strerror}") from None


def _run(options: argparse.Namespace, scratch: Path) -> bool:
    start, out = time.monotonic(), options.out.absolute()
    path = "interpreter" if options.rehearse else "cuda"
    carried.unpack(carried.WHEELS, scratch)
    environment = carried.environment(scratch, rehearsal=options.rehearse)
    heading = f"{'Rehearsed, with no GPU,' if options.rehearse else 'Run'} on "
    heading += f"{_machine(path, environment)}."
    heading += f" Only shard {options.shard} of each stage." * (options.shard != "1/1")
    every = stages(out, path, options.shard, options.workers)
    _clear(out, {stage.log for stage in every})
    chosen = [stage for stage in every if stage.name in options.stages or not options.stages]
    if left_out := [stage.name for stage in every if stage not in chosen]:
        heading += f" Left out: {', '.join(left_out)}."
        latest = max(stage.ends_by for stage in chosen)
        chosen = [replace(stage, ends_by=stage.ends_by / latest) for stage in chosen]
    schedule = Schedule(chosen, out, heading, environment)
    try:
        schedule.run(start, options.seconds)
    finally:
        if (ROOT / _FAILURES).exists():
            shutil.make_archive(str(out / "failures"), "zip", ROOT, _FAILURES)
    print(f"\n{schedule.summary()}", end="")
    return schedule.verdict in PASSES


def main() -> None:
    """Exits with 0 if every stage passed, with 2 if none could start, and otherwise with 1."""
    options = _options()
    for stop in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(stop) != signal.SIG_IGN or stop == signal.SIGINT:  # stages must get it
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="multikv-", ignore_cleanup_errors=True) as scratch:
            sys.exit(0 if _run(options, Path(scratch)) else 1)
    except Unready as error:
        print(f"gpu: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
