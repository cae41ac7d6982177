"""FILE and its options, as `plan`, `topology` and `diff` take them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from multikv_cli.launch.flags import FOR_CACHES, FOR_PLANS, F, Stated
from multikv_cli.quantities import Amount
from multikv_cli.subject import DEFAULT_MAX_LEN, DEFAULT_MEMORY, Input, planned
from multikv_contract import BadInput, Case, Options, Topology, limits
from multikv_contract.formats import from_json
from multikv_contract.quantities import NUMBER, SIZE, TOKENS
from multikv_models.source import Source, read_source

POLICY = click.Choice(["published", "vllm", "optimal", "own"], case_sensitive=False)
FILE = click.Path(path_type=Path, readable=False)
MODEL = click.Path(readable=False)
_TOKENS = Amount(TOKENS, most=limits.MAX_TOKENS)
_FOR_ANY_FILE = {*Options.__annotations__, "dcp", "pipeline_parallel_size", "stage", "ignored"}


def _all(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def config_options(command: F) -> F:
    return _all(
        click.option(
            "--draft-tokens",
            type=Amount(NUMBER, 0, limits.MAX_DRAFT_TOKENS),
            help="Drafts in a step.  [default: 0]",
        ),
        click.option(
            "--engine",
            type=click.Choice(["vllm", "vllm.cpp"], case_sensitive=False),
            help="Whose caches a config becomes.  [default: vllm, or vllm.cpp if published]",
        ),
        click.option(
            "--tp", type=Amount(NUMBER), help="Tensor parallelism of a config.  [default: 1]"
        ),
        click.option("--kv-dtype", help="Such as fp8 or bf16.  [default: the config's]"),
        click.option(
            "--block-tokens", type=_TOKENS, help="A config's block size.  [default: the engine's]"
        ),
        *FOR_CACHES,
    )(command)


def plan_options(command: F) -> F:
    return _all(
        click.option(
            "--layout",
            type=click.Choice(["block", "layer", "pools"], case_sensitive=False),
            help="[default: pools for policy published, vLLM's for a config, else block]",
        ),
        click.option(
            "--memory",
            "memory_bytes",
            type=Amount(SIZE),
            help=f"[default: {DEFAULT_MEMORY >> 30}GiB]",
        ),
        click.option(
            "--max-len",
            type=_TOKENS,
            help=f"[default: a config's own limit, else {DEFAULT_MAX_LEN}]",
        ),
        click.option(
            "--step-tokens",
            type=_TOKENS,
            help=f"Tokens in flight.  [default: vLLM's for a config, else {Options.step_tokens}]",
        ),
        click.option(
            "--prefix-caching",
            is_flag=True,
            default=None,
            help="Keep room for state snapshots.  [default: vLLM's for a config, else off]",
        ),
        click.option(
            "--checkpoint-blocks",
            type=Amount(NUMBER, 0, limits.MAX_CHECKPOINT_BLOCKS),
            help="[default: the config's, or 0]",
        ),
        click.option(
            "--hybrid/--no-hybrid", default=None, help="Allow several groups.  [default: yes]"
        ),
        click.option(
            "--max-groups", type=Amount(NUMBER), help="For policy optimal.  [default: no limit]"
        ),
        config_options,
        *FOR_PLANS,
    )(command)


def read_input(typed: str | Path, flags: Mapping[str, Any]) -> Input:
    """A topology, a case, a config, a model's folder or a hub id. A flag of None is not given."""
    return subject_of(read_source(typed), Stated.of(flags))


def subject_of(source: Source, stated: Stated) -> Input:
    given = stated.values
    if (
        "gpu_memory_utilization" in given
        and not {"memory_bytes", "num_gpu_blocks_override"} & given.keys()
    ):
        cause = "is not modelled, for the weights decide what it leaves; add --memory with vLLM's"
        raise BadInput(f"{cause} 'Available KV cache memory', or --log", "--gpu-memory-utilization")
    try:
        if source.is_config:
            from multikv_cli.launch.defaults import from_config

            return from_config(source, stated)
        for key in (key for key in given if key not in _FOR_ANY_FILE):
            raise BadInput("applies to a config, and this is a topology", stated.flag(key))
        if not {"topology", "options"} & source.fields.keys():
            return Input(planned(from_json(Topology, source.fields), given))
        case = from_json(Case, source.fields)
        again = planned(case.topology, {**vars(case.options), **given})
        return Input(case if again.options == case.options else again)
    except BadInput as error:
        raise source.blame(error) from None
