"""What a release stored in format version 1 opens whole, and means what it meant."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from multikv_conformance.suite.known import read_known_failures
from multikv_contract.formats import read_cases, read_topology, to_json

FILES = Path(__file__).with_name("format-1")
CASES = sorted(path for path in FILES.glob("*/*") if path.suffix in (".json", ".jsonl"))


def test_the_files_were_never_written_again():
    files = sorted(FILES.rglob("*.*"), key=Path.as_posix)
    digest = hashlib.sha256("".join(path.read_text("utf-8") for path in files).encode())
    assert digest.hexdigest() == "8b5daa9f84b9233ab15e2cfe8796651ca041a5821d6368ff490cf84faab28fe7"


def test_a_topology_opens_whole():
    path = FILES / "topology.json"
    assert to_json(read_topology(path)) == json.loads(path.read_text("utf-8"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.name)
def test_a_case_opens_whole(path):
    text = path.read_text("utf-8")
    stored = [json.loads(one) for one in (text.splitlines() if path.suffix == ".jsonl" else [text])]
    assert [to_json(case) for case in read_cases(path).values()] == stored


@pytest.mark.parametrize("backend", ["reference", "optimized"])
def test_every_case_still_holds(multikv, backend):
    result = multikv("golden", "check", *CASES, "--backend", backend)
    assert result.exit_code == 0, result.output
    assert ("1 skipped" if backend == "reference" else "0 skipped") in result.output


@pytest.mark.parametrize("path", sorted(FILES.glob("counterexamples/*")), ids=lambda p: p.stem)
def test_a_counterexample_still_shows_its_fault(multikv, path):
    assert multikv("golden", "check", path, "--backend", f"fault:{path.stem}").exit_code == 1


def test_known_failures_open():
    known = read_known_failures(FILES / "known.txt")
    assert list(known) == ["*/store/*-pools", "glm-deep/forward"]
    assert known["*/store/*-pools"] == "no separate pools yet"


def test_a_conversation_gets_the_same_answers():
    lines = (FILES / "protocol.txt").read_text("utf-8").splitlines()
    served = subprocess.run(
        [sys.executable, "-m", "multikv_cli", "serve", "--backend", "reference"],
        input="".join(f"{line[2:]}\n" for line in lines[::2]),
        capture_output=True,
        text=True,
        check=True,
    )
    for stored, given in zip(lines[1::2], served.stdout.splitlines(), strict=True):
        stored, given = json.loads(stored[2:]), json.loads(given)
        for answer in (stored, given):
            answer.get("error", {}).pop("message", None)  # its wording is free
        assert given == stored
