"""The commands that the docs show give the output shown, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def shown(commands):
    block = re.compile(rf"```console\n\$ multikv ((?:{commands}) .*)\n((?:(?!```).*\n)*)```")
    found = [pair for page in PAGES for pair in block.findall(page.read_text("utf-8"))]
    assert found
    return [pytest.param(command, output, id=command) for command, output in found]


@pytest.mark.parametrize(("command", "output"), shown("plan|diff"))
def test_a_shown_command(multikv, monkeypatch, command, output):
    monkeypatch.chdir(ROOT)
    assert multikv(*shlex.split(command)).output == output


@pytest.mark.parametrize(("command", "output"), shown("check"))
def test_a_shown_check(tmp_path, command, output):
    """`...` stands for the versions and the time."""
    arguments = [sys.executable, "-m", "multikv_cli", *shlex.split(command), "--workers", "0"]
    run = subprocess.run(arguments, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == ("FAIL" in output), run.stderr
    assert OutputChecker().check_output(output, run.stdout, ELLIPSIS), run.stdout


def test_links():
    broken = []
    for page in PAGES:
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            text = path.read_text("utf-8").lower() if anchor and path.exists() else ""
            if not path.exists() or (anchor and f"# {anchor.replace('-', ' ')}\n" not in text):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []
