"""Running commands under one deadline, with a summary on disk that is true at every moment."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu.carried import ROOT

PASSES = ("passed", "passed, with gaps")
_GRACE_SECONDS, _TICK_SECONDS = 3.0, 0.05
_TOTALS = re.compile(r"^[= ]*(.*\b\d+ (?:passed|failed|skipped|errors?)\b.*?)[= ]*$")


@dataclass(frozen=True)
class Stage:
    """It is stopped once the share `ends_by` of the time has gone, so that later stages get some.

    One in the `background` runs beside those that follow it, up to the first that runs `alone`.
    """

    name: str
    command: Sequence[str]
    log: str
    ends_by: float = 1.0
    background: bool = False
    alone: bool = False


@dataclass
class _Started:
    stage: Stage
    process: subprocess.Popen[bytes]
    seconds_before: float
    bytes_before: int
    interrupted_at: float | None = None


class Schedule:
    """`rows` has each stage's result, its time, and its own totals."""

    def __init__(
        self, stages: Sequence[Stage], out: Path, heading: str, environment: Mapping[str, str]
    ) -> None:
        self._stages, self._out, self._heading, self._env = stages, out, heading, environment
        self.rows = {stage.name: ("not run", "", "") for stage in stages}
        self._running: list[_Started] = []

    @property
    def verdict(self) -> str:
        results = {result for result, _, _ in self.rows.values()}
        if results <= {*PASSES}:
            return max(results, key=PASSES.index)
        return "failed" if "failed" in results else "unfinished"

    def summary(self) -> str:
        rows = [("Stage", "Result", "Time", "Totals"), ("---",) * 4]
        rows += [(name, *row) for name, row in self.rows.items()]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"{self._heading}\n\n{table}\n\n{self.verdict}\n"

    def run(self, start: float, seconds: float) -> None:
        """`start` is on the clock `time.monotonic`."""
        self._start, self._seconds = start, seconds
        self._save()
        try:
            for stage in self._stages:
                while any(stage.alone or not one.stage.background for one in self._running):
                    self._tend()
                if self._elapsed < stage.ends_by * seconds:
                    self._launch(stage)
                else:
                    self._note(stage, "not run", "", "no time was left")
            while self._running:
                self._tend()
        finally:
            for one in self._running:
                _signal(one.process, signal.SIGKILL)

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _launch(self, stage: Stage) -> None:
        self._note(stage, "unfinished", "", "")
        with (self._out / stage.log).open("ab") as log:
            size = log.tell()
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._running.append(_Started(stage, process, self._elapsed, size))

    def _tend(self) -> None:
        """A late stage gets Ctrl-C first, on which pytest reports its failures so far."""
        time.sleep(_TICK_SECONDS)
        for one in list(self._running):
            if one.process.poll() is not None:
                _signal(one.process, signal.SIGKILL)  # a leftover would share the benchmark's GPU
                self._running.remove(one)
                self._judge(one)
            elif one.interrupted_at is not None:
                if self._elapsed > one.interrupted_at + _GRACE_SECONDS:
                    _signal(one.process, signal.SIGKILL)
            elif self._elapsed > one.stage.ends_by * self._seconds:
                one.interrupted_at = self._elapsed
                _signal(one.process, signal.SIGINT)

    def _judge(self, one: _Started) -> None:
        """Exit status 0 is not enough: pytest has it when every test is skipped."""
        output = (self._out / one.stage.log).read_bytes()[one.bytes_before :]
        lines = output.decode(errors="replace").splitlines()
        totals = next(filter(None, map(_TOTALS.match, reversed(lines))), None)
        words = totals[1] if totals else f"exit status {one.process.returncode}"
        if one.interrupted_at is not None:
            result, words = "unfinished", f"its time ran out: see {one.stage.log}"
        elif one.process.returncode or not re.search(r"\b[1-9]\d* passed", words):
            result = "failed"
        else:
            result = PASSES[words.startswith(PASSES[1])]
        self._note(one.stage, result, f"{self._elapsed - one.seconds_before:.0f} s", words)

    def _note(self, stage: Stage, result: str, took: str, words: str) -> None:
        self.rows[stage.name] = result, took, words
        self._save()
        print(f"{self._elapsed:4.0f} s  {stage.name}: {words or 'started'}", flush=True)

    def _save(self) -> None:
        draft = self._out / "summary.new"
        draft.write_text(self.summary(), "utf-8")
        draft.replace(self._out / "summary.md")


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
