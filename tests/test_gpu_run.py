"""`python -m gpu`: its schedule on stages that stand in for the real ones, and its wheels."""

import os
import platform
import subprocess
import sys
import time
import zipfile

import pytest
from gpu import carried
from gpu.__main__ import stages
from gpu.stages import Schedule, Stage

from multikv_optimized import available_paths

HERE = carried.label("{}.{}".format(*sys.version_info), platform.machine())


def stage(name, script, **options):
    return Stage(name, ["sh", "-c", script], f"{name}.log", **options)


def run(out, *given):
    schedule = Schedule(given, out, "Here.", os.environ | {"OUT": str(out)})
    schedule.run(time.monotonic(), 1000)
    assert (out / "summary.md").read_text() == schedule.summary()
    return schedule


@pytest.mark.parametrize(
    ("script", "result"),
    [
        ("echo '== 3 passed, 1 skipped in 1s =='; echo a warning", "passed"),
        ("echo 'passed, with gaps: 9 passed, 0 failed, 2 skipped in 1.0 s'", "passed, with gaps"),
        ("echo '== 3 skipped in 1s =='", "failed"),
        ("echo 'inconclusive: 0 passed, 0 failed'", "failed"),
        ("echo '3 passed'; exit 1", "failed"),
        ("echo '3 passed'; kill -9 $$", "failed"),
        ("true", "failed"),
    ],
)
def test_a_stage_passes_only_if_it_says_that_something_did(tmp_path, script, result):
    (tmp_path / "one.log").write_text("5 passed\n")  # an earlier stage's, in the same log
    schedule = run(tmp_path, stage("one", script), stage("next", "echo 1 passed"))
    assert [row[0] for row in schedule.rows.values()] == [result, "passed"]
    assert schedule.verdict == result


def test_a_late_stage_is_stopped_and_the_next_still_runs(tmp_path, monkeypatch):
    """The time runs out when the stage is deaf to Ctrl-C, and has claimed a pass."""

    def elapsed(_):
        return 600 + time.monotonic() - start if (tmp_path / "ready").exists() else 0

    start = time.monotonic()
    monkeypatch.setattr(Schedule, "_elapsed", property(elapsed))
    monkeypatch.setattr("gpu.stages._GRACE_SECONDS", 0)
    late = stage("late", "trap '' INT; echo 1 passed; touch $OUT/ready; sleep 999", ends_by=0.5)
    starved = stage("starved", "echo 1 passed", ends_by=0.6)
    schedule = run(tmp_path, late, starved, stage("last", "cat $OUT/summary.md; echo 1 passed"))
    assert [row[0] for row in schedule.rows.values()] == ["unfinished", "not run", "passed"]
    assert schedule.verdict == "unfinished"
    assert "| last | unfinished |" in (tmp_path / "last.log").read_text()


def test_a_background_stage_overlaps_others_but_not_one_that_runs_alone(tmp_path):
    waits = (
        "until [ -e $OUT/middle ]; do sleep 0.01; done; sleep 0.2; touch $OUT/end; echo 1 passed"
    )
    schedule = run(
        tmp_path,
        stage("background", waits, background=True, ends_by=0.1),
        stage("middle", "touch $OUT/middle; echo 1 passed"),
        stage("alone", "[ -e $OUT/end ] && echo 1 passed", alone=True),
    )
    assert schedule.verdict == "passed"


def test_the_results_are_at_most_eight_files(tmp_path):
    logs = {each.log for each in stages(tmp_path, "cuda", "1/1", 16)}
    assert len(logs | {"summary.md", "figures.md", "failures.zip"}) <= 8


def test_the_wheels_come_before_the_machines_packages(tmp_path):
    from sessions.gpu import keep_python_files

    wheels, site = tmp_path / "wheels", tmp_path / "site"
    wheels.mkdir()
    with zipfile.ZipFile(tmp_path / "whole.whl", "w") as whole:
        whole.writestr("click/__init__.py", "print('carried')")
        whole.writestr("click/_C.so", "")
    keep_python_files(tmp_path / "whole.whl", wheels / "click.whl")
    (wheels / carried.LABEL).write_text(HERE)
    carried.unpack(wheels, site)
    assert [path.name for path in site.glob("click/*")] == ["__init__.py"]
    environment = carried.environment(site, rehearsal=False)
    assert "TRITON_INTERPRET" not in environment
    output = subprocess.check_output([sys.executable, "-c", "import click"], env=environment)
    assert output == b"carried\n"


@pytest.mark.parametrize(
    ("made_for", "words"),
    [("Python 2.7 on vax", "is for Python 2.7 on vax; run `./nox"), (HERE, "a.whl: cannot be")],
)
def test_wheels_that_cannot_serve(tmp_path, made_for, words):
    (tmp_path / carried.LABEL).write_text(made_for)
    (tmp_path / "a.whl").write_text("cut short")
    with pytest.raises(carried.Unready, match=words):
        carried.unpack(tmp_path, tmp_path / "site")


def command(tmp_path, *arguments):
    """Without the checkout's own wheels, which may be for another Python."""
    script = "from gpu import carried, __main__; carried.WHEELS /= 'none'; __main__.main()"
    words = [sys.executable, "-c", script, f"--out={tmp_path / 'out'}", *arguments]
    return subprocess.run(words, cwd=carried.ROOT, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    if available_paths()["cuda"] != "there is no GPU":
        pytest.skip("it needs triton, and no GPU")
    done = command(tmp_path)
    assert (done.returncode, done.stderr) == (2, "gpu: there is no GPU; --rehearse needs no GPU\n")
    assert not (tmp_path / "out").exists()


def test_it_starts_on_the_standard_library_alone():
    words = [sys.executable, "-SE", "-m", "gpu", "sweet"]
    done = subprocess.run(words, cwd=carried.ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "'sweet' is not one of agreement, suite" in done.stderr
