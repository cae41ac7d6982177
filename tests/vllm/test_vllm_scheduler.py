"""The adapter runs vLLM's own scheduler, under its defaults, and hides none of its faults."""

import subprocess
import sys
from importlib import import_module

import pytest

from multikv_conformance.backends.vllm.config import _FIELDS
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.named import Named
from multikv_conformance.verdict.behaviours import BEHAVIOURS
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Serving
from multikv_models.miniatures import MINIATURES

OFFLINE = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print(event, flush=True)
        raise OSError("the adapter must stay off the network")
sys.addaudithook(refuse)
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.runner.explore import Exploration
Exploration(load_candidate(("--backend", "vllm")), "exact", 0).workloads(60)
"""


def trial(candidate, miniature, scenario):
    return Named(MINIATURES[miniature].topology, scenario=scenario).trial(candidate)


def test_workloads_reach_every_behaviour_but_the_workers_padding(vllm_candidate):
    notes = Exploration(vllm_candidate, "exact", 0).workloads(300)
    assert {name for name in BEHAVIOURS if not notes.seen[name]} - {"lost hits"} == {"padded steps"}
    assert notes.seen["cases"] > 250


def test_it_stays_off_the_network_and_prints_nothing(real_vllm):
    done = subprocess.run([sys.executable, "-c", OFFLINE], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("steps", "kind"), [(1, "Scheduler"), (2, "AsyncScheduler"), (3, "AsyncScheduler")]
)
def test_what_is_not_set_has_vllms_default(real_vllm, vllm_candidate, steps, kind):
    run = trial(vllm_candidate, "glm-miniature", "prefix-hit")
    case, serving = run.case, Serving(steps_in_flight=steps)
    ours = vllm_candidate.backend.scheduler(case.topology, run.plan, case.options, serving)
    assert (type(ours.real), ours.header.steps_in_flight) == (getattr(real_vllm, kind), steps)
    assert ours.real.cache_config.prefix_cache_retention_interval == 0
    assert ours.real.scheduler_config.scheduler_reserve_full_isl


def test_every_setting_that_is_passed_on_is_one_of_vllms(vllm_candidate):
    offered = vllm_candidate.backend.offer.settings
    assert [name for names in _FIELDS.values() for name in names if name not in offered] == []


@pytest.mark.parametrize("miniature", ["glm-miniature", "qwen-ring", "deepseek-miniature"])
def test_stored_events_replay_with_their_hits(vllm_candidate, miniature):
    assert trial(vllm_candidate, miniature, "mixed").run("allocate").seen["hits"] == 2


def eager_window(self, computed):
    return max(0, computed - self.num_retained_tokens + self.block_size)


def no_hit(self, request, bound=None):
    return self.empty_kv_cache_blocks, 0, 0


def nothing(*arguments, **keywords):
    return None


def no_keys(*arguments):
    return []


MANAGERS = "single_type_kv_cache_manager"


@pytest.mark.parametrize(
    ("module", "name", "fault", "checkers"),
    [
        (MANAGERS, "SlidingWindowManager.get_num_skipped_tokens", eager_window, "reads writes"),
        ("kv_cache_manager", "KVCacheManager.get_computed_blocks", no_hit, "reuse"),
        ("kv_cache_manager", "KVCacheManager.free", nothing, "leaks"),
        (MANAGERS, "MambaManager.remove_skipped_blocks", nothing, "leaks"),
        (MANAGERS, "FullAttentionManager._apply_cow", nothing, "reads writes leaks"),
        ("kv_cache_utils", "_gen_lora_extra_hash_keys", no_keys, "reads"),
        ("kv_cache_utils", "_gen_prompt_embeds_extra_hash_keys", no_keys, "reads"),
        ("sched.scheduler", "Scheduler._drain_deferred_frees", nothing, "leaks progress"),
        ("sched.scheduler", "Scheduler._handle_failed_recving", lambda *_: set(), "reads"),
    ],
)
def test_a_fault_in_vllm_is_caught(vllm_candidate, monkeypatch, module, name, fault, checkers):
    import_module(f"vllm.v1.core.{module}")
    monkeypatch.setattr(f"vllm.v1.core.{module}.{name}", fault)
    with pytest.raises(Mismatch) as failure:
        Exploration(vllm_candidate, "exact", 0).workloads(2000)
    assert failure.value.finding.checker in checkers.split()
