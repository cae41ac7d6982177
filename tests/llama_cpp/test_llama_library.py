"""The binding and the converted checkpoints, against transformers."""

import signal
import subprocess
import sys
from contextlib import closing
from functools import cache

import numpy as np
import pytest

from multikv_conformance.backends.llama_cpp.convert import convert
from multikv_conformance.backends.llama_cpp.library import Context, LlamaError, Model, Settings
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.checkpoints.oracle import load_oracle

A, B = np.random.RandomState(0).randint(256, size=(2, 300)).tolist()


@cache
def expected(name, tokens):
    logits, margins = load_oracle(CHECKPOINTS[name]).with_margins(tokens)
    assert margins.min() > 1e-5, "rounding could flip a top-k"
    return logits.numpy()


def error(name, tokens, start, logits):
    return np.abs(expected(name, tuple(tokens))[start : start + len(logits)] - logits).max()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_whole_prompt_matches_transformers(llama_model, name):
    with closing(Context(llama_model(name), Settings())) as context:
        assert error(name, A, 0, context.decode([(0, 0, A)])) < 1e-4
        assert context.pos_max(0) == len(A) - 1


@pytest.mark.parametrize("unified", [True, False])
@pytest.mark.parametrize("name", ["glm-checkpoint", "qwen-checkpoint", "deepseek-checkpoint"])
def test_every_call_keeps_the_logits(llama_model, name, unified):
    settings = Settings(unified=unified, rollback_depth=3)
    with closing(Context(llama_model(name), settings)) as context:

        def check(sequence, tokens, start, end):
            logits = context.decode([(sequence, start, tokens[start:end])])
            assert error(name, tokens, start, logits) < 1e-4

        ragged = context.decode([(0, 0, A[:21]), (1, 0, B[:6])])
        assert max(error(name, A, 0, ragged[:21]), error(name, B, 0, ragged[21:])) < 1e-4
        context.decode([(0, 21, [A[21], 1, 2])])
        assert context.seq_rm(0, 22)
        check(0, A, 22, 25)
        context.seq_cp(0, 2)
        check(2, A, 25, 30)
        saved = context.save_sequence(1)
        assert context.restore_sequence(3, saved) == len(saved)
        check(3, B, 6, 9)

        partial = context.save_sequence(0, partial=True)
        assert 0 < len(partial) < len(context.save_sequence(0))
        context.decode([(0, 25, B[:20])])
        assert context.restore_sequence(0, partial, partial=True) == len(partial)
        assert context.seq_rm(0, 25)
        check(0, A, 25, 28)

        whole = context.save()
        context.clear()
        assert context.pos_max(2) == -1
        assert context.restore(whole) == len(whole)
        check(2, A, 30, 33)


def test_keeping_one_sequence_forgets_the_others(llama_model):
    with closing(Context(llama_model("window-checkpoint"), Settings())) as context:
        context.decode([(0, 0, A[:5]), (1, 0, B[:7])])
        context.seq_keep(1)
        assert [context.pos_max(0), context.pos_min(1), context.pos_max(1)] == [-1, 0, 6]


@pytest.mark.parametrize(("swa_full", "keeps_all"), [(True, True), (False, False)])
def test_a_window_forgets_unless_it_is_full(llama_model, swa_full, keeps_all):
    model = llama_model("window-checkpoint")
    assert (model.n_swa, model.has_states) == (12, False)
    with closing(Context(model, Settings(swa_full=swa_full))) as context:
        context.decode([(0, 0, A)])
        assert (context.pos_min(0) == 0) == keeps_all


@pytest.mark.parametrize(("kind", "least", "most"), [("f16", 1e-4, 0.05), ("q8_0", 5e-3, 0.5)])
def test_a_narrow_cache_rounds(llama_model, kind, least, most):
    settings = Settings(key_type=kind, value_type=kind, flash_attention=True)
    with closing(Context(llama_model("window-checkpoint"), settings)) as context:
        assert least < error("window-checkpoint", A, 0, context.decode([(0, 0, A[:40])])) < most


def test_refusals_are_passed_on(llama_model, llama_shim, tmp_path, capfd):
    model = llama_model("lfm2-checkpoint")
    with closing(Context(model, Settings(cells=256))) as context:
        context.decode([(2, 0, B[:100])])
        assert context.decode([(0, 0, A[:200])]) == 1
        assert context.decode([(9, 0, A[:1])]) == -1
        context.decode([(0, 0, A[:9])])
        assert not context.seq_rm(0, 5)
        assert context.restore_sequence(1, b"no state") == 0
    with pytest.raises(ValueError, match="closed"):
        context.pos_max(0)
    with pytest.raises(LlamaError, match="no context"):
        Context(model, Settings(value_type="q8_0"))
    with pytest.raises(LlamaError, match="cannot load"):
        Model(llama_shim, tmp_path / "missing.gguf")
    assert "failed to load model" in capfd.readouterr().err


def test_an_assertion_aborts_without_a_debugger(llama_source, llama_shim):
    program = """if True:
        import pathlib, resource, sys
        from multikv_conformance.backends.llama_cpp.library import Context, Model, Settings
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model = Model(*map(pathlib.Path, sys.argv[1:]))
        Context(model, Settings(batch=32)).decode([(0, 0, [1] * 33)])
    """
    files = [llama_shim, convert(llama_source, "window-checkpoint")]
    done = subprocess.run([sys.executable, "-c", program, *files], capture_output=True, text=True)
    assert done.returncode == -signal.SIGABRT
    assert "GGML_ASSERT" in done.stderr.splitlines()[-1]
    assert not done.stdout
