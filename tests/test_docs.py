"""The commands that the docs show give the output shown, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from collections import Counter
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


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8").lower())
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_links():
    broken = []
    for page in PAGES:
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []


def unwrapped(page):
    return " ".join(page.read_text("utf-8").split())


def test_the_readme_counts_the_faults_found():
    stated = re.findall(r"`\./nox -s (\w+) -- \S+` \| (\d+) \|", unwrapped(ROOT / "README.md"))
    listed = re.findall(r"\| \[\S+\]\(\.\./reproducers/(\w+)/", unwrapped(ROOT / "docs/found.md"))
    assert {engine: int(count) for engine, count in stated} == Counter(listed)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*-bugs.md")), ids=lambda page: page.stem)
def test_the_readme_counts_the_bugs_put_back(page):
    figures = r"of (\S+) .*?(\d+ of \d+) are caught .*? (\d+) were chosen .*?(\d+) of those"
    engine, caught, blind, first = re.search(figures, unwrapped(page)).groups()
    said = f"[{caught}](docs/{page.name}) in {engine} (blind, at the first try: {first} of {blind})"
    assert said in unwrapped(ROOT / "README.md")
