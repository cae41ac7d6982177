"""The faults, the page about them, and the command. `nox -s faults` runs the whole matrix."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from multikv_cli.faults import faults
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.shrink import is_small
from multikv_conformance.faults import FAULTS, report
from multikv_conformance.faults.matrix import Catch, catch
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker
from multikv_conformance.verdict.ratios import warnings_of
from multikv_contract import BadInput

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "faults.md").read_text(encoding="utf-8")
FIRST_CASES = dict(re.findall(r"^\| (F\d\d) \|.*\| (\S+/\S+/\S+) \|", PAGE, re.MULTILINE))


def results(backend, **settings):
    worker = Worker(Settings((("--backend", backend),), **settings))
    return [worker.run(check) for check in worker.checks()]


def untimed(page):
    return re.sub(r"\| \d+\.\d \|$", "", page, flags=re.MULTILINE)


def test_the_page_says_what_each_fault_s_first_case_finds():
    catches = []
    for fault in FAULTS.values():
        (result,) = results(f"fault:{fault.id}", cases=(FIRST_CASES[fault.id],))
        assert result.status == ("passed" if fault.valid else "failed"), fault.id
        assert fault.valid or is_small(result.reproducer), fault.id
        catches.append(Catch(fault, result, 0.0))
    machine = re.search(r"behind it, on (.*)\.", PAGE)[1]
    assert untimed(report.page(catches, machine)) == untimed(PAGE)


def test_only_the_loader_knows_of_faults():
    package = ROOT / "conformance" / "multikv_conformance"
    naming = [
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if path.parent.name != "faults" and "multikv_conformance.faults" in path.read_text("utf-8")
    ]
    assert naming == ["backends/loading.py"]


@pytest.mark.parametrize("judge", ["exact", "invariants"])
def test_prescribed_plans_get_no_warning(judge):
    plans = results("optimized:numba", levels=("plan",), judge=judge, cases=("*-*", "awkward"))
    assert sum(result.status == "passed" for result in plans) > 50
    assert not [warning for result in plans for warning in warnings_of(result.notes)]


def test_costly_checks_are_skipped_once_their_level_has_failed():
    found = results("fault:F04", levels=("plan", "index"))
    assert sum(result.status == "failed" for result in found) > 1
    generated = [(r.level, r.status) for r in found if r.row == "generated"]
    assert set(generated[1:]) == {("plan", "skipped"), ("index", "passed")}


def test_a_valid_fault_that_fails_is_trouble():
    assert catch(FAULTS["F02"], ("--backend", "fault:F01")).trouble == "is valid, and failed"


def test_the_command_prints_the_matrix():
    result = CliRunner().invoke(faults, ["f1", "F05", "--findings"])
    assert result.exit_code == 0
    assert "this state's page times its block size" in result.output
    assert re.search(r"F05 +FAIL .* awkward/plan/published-block", result.output)
    assert result.output.endswith("2 of 2 faults caught\n")


@pytest.mark.parametrize("name", ["F33", "", "F0x"])
def test_an_unknown_fault_is_bad_input(name):
    with pytest.raises(BadInput, match="is no fault; they are F01 to F32"):
        load_candidate(("--backend", f"fault:{name}"))
