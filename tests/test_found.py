"""docs/found.md, the known failures of each engine and their scripts agree."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "found.md").read_text("utf-8")
KNOWN = (ROOT / "conformance" / "multikv_conformance" / "backends").glob("*/known.py")


@pytest.mark.parametrize("engine", sorted(path.parent.name for path in KNOWN))
def test_each_known_failure_has_one_row_and_its_own_script(engine):
    kinds = import_module(f"multikv_conformance.backends.{engine}.known").KINDS
    rows = re.findall(rf"^\| \[(.*?)\]\(\.\./(reproducers/{engine}/.*?)\)", PAGE, re.MULTILINE)
    assert sorted(kind for kind, _ in rows) == sorted(kinds)
    for kind, script in rows:
        assert (ROOT / script).is_file()
        assert Path(script).stem == kind.replace("-", "_")
