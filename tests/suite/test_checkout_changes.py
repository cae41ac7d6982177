"""Which lines of a checkout count as changed, whatever git's settings."""

import base64
import hashlib

import pytest

from multikv_conformance.checkout import account
from multikv_conformance.checkout.changes import Change, changes
from multikv_conformance.checkout.git import checkout_of
from multikv_conformance.checkout.release import is_release
from multikv_conformance.checkout.statements import statements
from multikv_contract import BadInput

TEXT = '''\
"""A module."""
LIMIT = 4


def clip(size,
         least=1):
    """A function."""
    if size > LIMIT:
        size = LIMIT
        size -= 1
    # A comment.
    size += 2
    return max(
        size,
        least,
    )


def other():
    return 3
'''


@pytest.fixture
def repository(repository):
    repository.commit({"engine/a.py": TEXT})
    return repository


def found(repository, base=None):
    source = repository.root / "engine"
    each = changes(checkout_of(source, base), source)
    return {c.name: c.obstacle or list(c.witnesses) for c in each if c.obstacle or c.witnesses}


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("size += 2", "size += 3", [12]),
        ("        least,", "        least + 1,", [15]),
        ("A comment.", "Another.\n", []),
        ("A function.", "A function,\n\n    at length.", []),
        ('    """A function."""\n', "", []),
        ("    # A comment.\n", "", []),
        ("LIMIT = 4", "LIMIT = 4\nif TYPE_CHECKING:\n    import torch", []),
        ("        size -= 1\n", "", [9]),
        ("        size -= 1", "        # size -= 1", [9]),
        ("        size = LIMIT\n", "", [9]),
        ("    size += 2\n", "", [12]),
        ("        least,\n", "", [14]),
        ("\n\ndef other():\n    return 3\n", "", [5]),
    ],
)
def test_only_code_counts_and_a_deletion_counts_by_a_neighbour_in_its_block(
    repository, old, new, lines
):
    repository.edit("engine/a.py", old, new)
    assert found(repository) == ({"engine/a.py": lines} if lines else {})


@pytest.mark.parametrize(
    ("text", "line", "witnesses"),
    [
        ("@cache\ndef f():\n    pass\n", 1, {3}),
        ("x = 1\ndef f(a=1): return a\n", 2, {-2}),
        ("x = 1\ndef f(a=1):\n    'Nothing.'\n", 2, {-2}),
        ("def f():\n    global x\n    x = 1\n", 2, {2, 3}),
        ("def f():\n    x: int\n    x = 1\n", 2, {2, 3}),
        ("class A:\n    x: int\n    y: int\n", 2, {2}),
        ("if x:\n    a()\nelse:\n    b()\nc()\n", 3, {4}),
        ("def f():\n    def g():\n        pass\n    return g\n", 2, {3}),
        ("x = '''\ntext\n'''\n", 2, {1, 2, 3}),
    ],
)
def test_what_shows_that_a_line_ran(text, line, witnesses):
    assert statements(text.encode())[line].witnesses == witnesses


def test_every_kind_of_change_counts_under_settings_that_reshape_a_diff(repository, monkeypatch):
    names = ["a b.py", "größe.py", "[a].py", "old.py", "moved.py", "gone.py", "kept.py"]
    repository.commit(
        {f"engine/{name}": TEXT.replace("size", f"s{n}") for n, name in enumerate(names)}
    )
    repository.commit({"engine/gone.py": "x = 1\n"})
    repository.git("checkout", "-b", "topic")
    for name in names[:4]:
        repository.edit(f"engine/{name}", "LIMIT = 4", "LIMIT = 5")
        repository.edit(f"engine/{name}", "return 3", "return 4")
    repository.git("commit", "-m", "Change", "engine/a b.py")
    repository.git("add", "engine/größe.py")
    repository.git("mv", "engine/old.py", "engine/new.py")
    repository.git("mv", "engine/moved.py", "engine/there.py")
    repository.git("rm", "engine/gone.py")
    (repository.root / "engine/kept.py").chmod(0o755)
    repository.write({"engine/added.py": "# New.\nx = 1\n", "engine/broken.py": "def f(:\n"})
    repository.write({"csrc/a.cu": "", "docs/a.py": "x", "tests/a.py": "x", "report.xml": ""})
    repository.write({".gitattributes": "*.py -diff\n"})
    for setting in (
        *("diff.noprefix true", "diff.external false", "color.ui always", "diff.renames false"),
        *("diff.context 9", "diff.interHunkContext 99", "diff.relative true"),
    ):
        repository.git("config", *setting.split())
    monkeypatch.setenv("GIT_DIFF_OPTS", "--unified=7")
    changed = found(repository)
    assert "not Python" in changed.pop("csrc/a.cu")
    assert "deleted" in changed.pop("engine/gone.py")
    assert "SyntaxError" in changed.pop("engine/broken.py")
    edited = {f"engine/{name}": [2, 20] for name in (*names[:3], "new.py")}
    assert changed == edited | {"engine/added.py": [2], "engine/there.py": [2]}


def test_the_base_is_the_merge_base_with_the_upstream_unless_one_is_named(repository):
    repository.git("checkout", "-b", "ahead")
    repository.commit({"engine/theirs.py": "x = 1\n"})
    repository.git("update-ref", "refs/remotes/upstream/main", "HEAD")
    repository.git("checkout", "main")
    repository.commit({"engine/mine.py": "y = 2\n"})
    assert found(repository) == {"engine/mine.py": [1]}
    assert "upstream/main" in checkout_of(repository.root, None).label
    assert found(repository, "HEAD") == {}
    repository.git("update-ref", "-d", "refs/remotes/upstream/main")
    repository.git("branch", "-m", "trunk")
    assert checkout_of(repository.root, None).label.endswith("(HEAD)")
    repository.git("checkout", "--orphan", "unborn")
    assert set(found(repository)) == {"engine/a.py", "engine/mine.py"}


@pytest.mark.parametrize(
    "revision", ["nowhere", "", "--all", "HEAD..HEAD", "HEAD:engine", "f" * 40]
)
def test_an_unknown_base_is_refused(repository, revision):
    with pytest.raises(BadInput, match=r"--base: .* is no revision of"):
        found(repository, revision)


def test_a_release_inside_another_clone_is_no_checkout_and_no_release_once_edited(repository):
    digest = base64.urlsafe_b64encode(hashlib.sha256(b"x = 1\n").digest()).decode().rstrip("=")
    repository.write({".gitignore": "site\n", "site/engine/a.py": "x = 1\n"})
    source = repository.root / "site/engine"
    assert checkout_of(source, None) is None
    assert not is_release(source)
    repository.write({"site/engine-1.dist-info/RECORD": f"engine/a.py,sha256={digest},6\n"})
    assert is_release(source)
    repository.edit("site/engine/a.py", "1", "2")
    assert not is_release(source)


def test_the_account_of_a_large_change_is_short():
    witnesses = {line: frozenset([line]) for line in range(1, 1000)}
    changed = [Change(f"{n}.py", "path", witnesses, tuple(witnesses)) for n in range(300)]
    seen = {"path": set(range(0, 1000, 2))}
    gaps, remarks = account.gaps(changed, seen), account.remarks("base", changed, seen)
    assert gaps[0] == "0.py: 1, 3, 5, 7, 9, 11, 13, 15, and 492 more never ran"
    assert gaps[-1] == "290 more changed files were not reached in full"
    assert remarks[0] == "changed since base: 300 files; 149,700 of 299,700 changed lines ran"
    assert len("\n".join(gaps + remarks)) < 1500
