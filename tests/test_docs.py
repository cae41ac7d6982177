"""The commands that the docs show give the output shown, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHOWN = re.compile(r"```console\n\$ multikv ((?:plan|diff) .*)\n((?:(?!```).*\n)*)```")


@pytest.mark.parametrize(
    ("command", "output"),
    [pytest.param(*s, id=s[0]) for page in PAGES for s in SHOWN.findall(page.read_text("utf-8"))],
)
def test_a_shown_command(multikv, monkeypatch, command, output):
    monkeypatch.chdir(ROOT)
    assert multikv(*shlex.split(command)).output == output


def test_links():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            path = page.parent / target if target else page
            text = path.read_text("utf-8").lower() if anchor and path.exists() else ""
            if not path.exists() or (anchor and f"# {anchor.replace('-', ' ')}\n" not in text):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []
