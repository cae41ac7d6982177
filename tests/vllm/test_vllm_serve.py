"""What `plan` takes for `vllm serve`'s flags and defaults, against vLLM's own code."""

import ast
import io
from contextlib import suppress
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest

from multikv_cli.explain.startup import Comparison
from multikv_cli.inputs import subject_of
from multikv_cli.launch.flags import MODELLED, Stated
from multikv_cli.launch.in_flight import batch_tokens, batches
from multikv_cli.launch.log import read_log
from multikv_cli.plan import plan
from multikv_conformance.backends.vllm.plan import vllm_plan
from multikv_contract import BadInput, OutOfMemory
from multikv_models.declare import declare, declare_served
from multikv_models.families import kv_formats
from multikv_models.families.gpus import GPUS
from multikv_models.families.release import Release
from multikv_models.source import Source, read_source

EXAMPLE = read_source(Path(__file__).parents[2] / "examples" / "qwen3.6-35b")
WINDOWS = EXAMPLE.fields | {"model_type": "gpt_oss", "sliding_window": 128}


@pytest.fixture(scope="module")
def arg_utils(real_vllm):
    return import_module("vllm.engine.arg_utils")


def test_every_flag_is_modelled_ignored_or_refused(arg_utils):
    parser = arg_utils.AsyncEngineArgs.add_cli_args(
        arg_utils.FlexibleArgumentParser(add_help=False)
    )
    flags = [
        (flag, action.nargs != 0) for action in parser._actions for flag in action.option_strings
    ]
    # The server's own flags are the fields of classes whose module needs its web framework.
    source = Path(arg_utils.__file__).parents[1] / "entrypoints" / "common" / "cli_args.py"
    for kind in ast.parse(source.read_text("utf-8")).body:
        if getattr(kind, "name", "").endswith("FrontendArgs"):
            fields = [each for each in kind.body if isinstance(each, ast.AnnAssign)]
            flags += [(f"--{each.target.id}", False) for each in fields]
    assert {"--port", "-tp", "--disable-prefix-caching"} <= {flag for flag, _ in flags}
    values = {"json": "{}", "choice": "balanced"}
    for flag, takes_one in flags:
        known = MODELLED.get(flag[2:].replace("-", "_"))
        value = "{}" if flag == "-sc" else values.get(known and known.kind.name, "2")
        with suppress(BadInput):  # an unknown flag is click's UsageError
            plan.make_context("plan", ["model", flag, *[value] * takes_one])


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_the_default_batch(arg_utils, gpu):
    card = mock.Mock(**{f"is_{kind}.return_value": False for kind in ("tpu", "cpu")})
    card.get_device_total_memory.return_value = gpu.gib << 30
    card.get_device_name.return_value = f"NVIDIA {gpu.name}"
    card.is_device_capability = lambda pair: pair == divmod(gpu.capability, 10)
    _, declared = declare_served(WINDOWS, "model", {"gpu": gpu.name})
    server = import_module("vllm.usage.usage_lib").UsageContext.OPENAI_API_SERVER
    for mode, chunked, requests, max_len in product(
        ("balanced", "throughput"), (True, False), (None, 2), (5, 1000, 50_000)
    ):
        given = {"performance_mode": mode, "enable_chunked_prefill": chunked}
        given |= {"max_num_seqs": requests} if requests else {}
        theirs = object.__new__(arg_utils.EngineArgs)
        vars(theirs).update(given)
        model = SimpleNamespace(max_model_len=max_len, is_multimodal_model=False)
        with mock.patch.object(arg_utils, "current_platform", card):
            theirs._set_default_max_num_seqs_and_batched_tokens_args(
                server, model, SimpleNamespace(use_batched_dp_moe=False)
            )
        assert batch_tokens(given, declared, max_len) == theirs.max_num_batched_tokens


@pytest.mark.parametrize(("stages", "ahead", "depth"), list(product((1, 3), (True, False), (2, 4))))
def test_the_steps_in_flight(real_vllm, stages, ahead, depth):
    scheduler = {"async_scheduling": ahead, "async_scheduling_depth": depth}
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(pipeline_parallel_size=stages),
        scheduler_config=SimpleNamespace(**scheduler),
    )
    ours = batches(scheduler | {"pipeline_parallel_size": stages}, Release(), True)
    assert ours == real_vllm.VllmConfig.max_concurrent_batches.fget(config)


def test_the_defaults_of_the_cache(real_vllm):
    theirs, ours = real_vllm.CacheConfig(), declare(WINDOWS, "model")
    assert ours.topology.caches[0].block_tokens == theirs.block_size
    assert ours.prefix_caching == theirs.enable_prefix_caching
    assert batches({}, Release(), True) == real_vllm.SchedulerConfig.async_scheduling_depth
    layout, *_ = import_module("vllm.v1.attention.backends.utils").get_supported_kv_cache_layouts(
        []
    )
    assert (ours.layout == "block") == layout.is_block_outermost


@pytest.mark.parametrize("typed", ["4096", "128k", "128K", "25.6k", "1M", "2g", "auto", "-1"])
def test_a_length_is_read_as_vllm_reads_it(real_vllm, typed):
    theirs = import_module("vllm.utils.argparse_utils").human_readable_int_or_auto(typed)
    assert MODELLED["max_model_len"].kind.convert(typed, None, None) == theirs


def test_every_kv_dtype_is_known(real_vllm):
    plain = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}
    ours = {*plain, *kv_formats.HEAD_BYTES, *kv_formats.LATENT_BYTES, *kv_formats.UNMODELLED}
    assert ours == set(get_args(import_module("vllm.config.cache").CacheDType))
    latents = import_module("vllm.v1.kv_cache_interface").DS_MLA_STATE_CONTENT_BYTES
    assert latents == kv_formats.LATENT_BYTES


@pytest.mark.parametrize("dim", [64, 96, 256])
def test_packed_rows(real_vllm, dim):
    turboquant = import_module("vllm.model_executor.layers.quantization.turboquant.config")
    for name in turboquant.TQ_PRESETS:
        theirs = turboquant.TurboQuantConfig.from_cache_dtype(name, dim).slot_size_aligned
        assert kv_formats.HEAD_BYTES[name](dim, dim) == theirs
    half = import_module("vllm.utils.torch_utils").nvfp4_kv_cache_full_dim(dim)
    assert kv_formats.HEAD_BYTES["nvfp4"](dim, dim) == 2 * half


@pytest.mark.parametrize("config", [EXAMPLE.fields, WINDOWS])
@pytest.mark.parametrize("flags", [{}, {"draft_tokens": 2}, {"pipeline_parallel_size": 2}])
def test_vllms_own_refusal_is_explained(real_vllm, config, flags):
    source = Source("model", "config.json", config)
    given = {"memory_bytes": 1_500_000_000, "max_model_len": config["max_position_embeddings"]}
    case = subject_of(source, Stated.of(given | flags)).case
    with pytest.raises(OutOfMemory) as refusal:
        vllm_plan(real_vllm, case.topology, case.options)
    log = read_log(io.BytesIO(str(refusal.value.__context__).encode()), Stated.of(flags))
    assert log.outcome.longest > 0
    assert Comparison.of(log, subject_of(source, log.stated)).agrees()
