import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run(tmp_path):
    """Runs a command line in a process of its own, since the suite is itself a pytest run."""
    folders = [str(Path(__file__).parent), *filter(None, sys.path)]

    def run(line):
        words = [sys.executable, "-m", "multikv_cli", *shlex.split(line)[1:]]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        done = subprocess.run(
            words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )
        assert "Traceback" not in done.stderr
        return done

    return run


class Repository:
    def __init__(self, root):
        self.root = root
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        author = "-c", "user.name=A", "-c", "user.email=a@example.org"
        subprocess.run(["git", *author, *arguments], cwd=self.root, check=True, capture_output=True)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text, "utf-8")

    def edit(self, name, old, new):
        text = (self.root / name).read_text("utf-8")
        assert text.count(old) == 1
        self.write({name: text.replace(old, new)})

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "-m", "Add")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """An empty git repository, in the folder where `run` runs."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    return Repository(tmp_path)
