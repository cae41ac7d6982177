"""The generated life cycles find each known failure of llama.cpp unaided, and shrink it."""

from contextlib import closing
from functools import partial
from random import Random

import pytest

from multikv_conformance.backends.llama_cpp.known import KINDS
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.sequences import sequence_case
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.sequences import judge_sequences
from multikv_conformance.verdict.finding import Notes
from multikv_contract import Unsupported

# A cheap checkpoint that has each, and the first seed that finds it, where the search starts.
FOUND_ON = {
    "window-purged-by-dry-run": ("window-checkpoint", 18),
    "fork-after-rollback": ("lfm2-checkpoint", 19),
    "rollback-after-cells-moved": ("lfm2-checkpoint", 42),
    "rollback-refused": ("lfm2-checkpoint", 78),
    "queued-copy": ("lfm2-checkpoint", 1),
    "copy-source-cleared": ("deepseek-checkpoint", 35),
}


@pytest.fixture(scope="module")
def llama(llama_source):
    with closing(load_candidate(("--backend", "llama.cpp"))) as candidate:
        yield candidate


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_that_is_not_listed_fails_and_is_shrunk(llama, monkeypatch, kind):
    checkpoint, first = FOUND_ON[kind]
    with monkeypatch.context() as patch:
        patch.setattr(llama.backend.part, "kinds", KINDS.keys() - {kind})
        for seed in range(first, first + 300):
            case = sequence_case(Random(f"{checkpoint}/{seed}"), checkpoint, llama.settings)
            run = partial(judge_sequences, case, llama, Notes())
            if (result := Check(llama, checkpoint, "forward", "", run).result("exact")).finding:
                break
    assert result.status == "failed"
    assert len(result.reproducer.events) <= min(12, len(case.events) - 1)
    with pytest.raises(Unsupported, match=f"known failure {kind}:"):
        judge_sequences(result.reproducer, llama, Notes())
