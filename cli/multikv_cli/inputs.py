"""FILE and its options, as `plan`, `topology` and `diff` take them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os.path import abspath
from pathlib import Path
from typing import Any, TypeVar

import click

from multikv_cli.quantities import Amount
from multikv_conformance.measures import check_page_sizes
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput, Case, Options, Topology, limits
from multikv_contract.formats import from_json
from multikv_contract.json_text import read_json
from multikv_contract.quantities import NUMBER, SIZE, TOKENS

F = TypeVar("F", bound=Callable[..., Any])
DEFAULT_MEMORY = 40 * 2**30
DEFAULT_MAX_LEN = 32768
POLICY = click.Choice(["published", "vllm", "optimal", "own"], case_sensitive=False)
FILE = click.Path(path_type=Path, readable=False)
_TOKENS = Amount(TOKENS, most=limits.MAX_TOKENS)
_CONFIG_ONLY = ("engine", "tp", "kv_dtype", "block_tokens")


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
    )(command)


def plan_options(command: F) -> F:
    return _all(
        click.option(
            "--layout",
            type=click.Choice(["block", "layer", "pools"], case_sensitive=False),
            help="[default: pools for policy published, else block]",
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
            help=f"[default: {DEFAULT_MAX_LEN}, or the model's limit if less]",
        ),
        click.option("--step-tokens", type=_TOKENS, help=f"[default: {Options.step_tokens}]"),
        click.option(
            "--prefix-caching", is_flag=True, default=None, help="Keep room for state snapshots."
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
    )(command)


@dataclass(frozen=True)
class Input:
    """A case to plan, and what was assumed to get it from a config."""

    case: Case
    assumptions: tuple[str, ...] = ()


def read_input(path: Path, flags: Mapping[str, Any]) -> Input:
    """`path` is a topology, a case, a config or a model's folder. A flag of None is not given."""
    file = path / "config.json" if path.is_dir() else path
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        value = read_json(file)
        if not isinstance(value, dict):
            raise BadInput("must be a JSON object: a topology, a case or a config")
        if not {"multikv", "caches", "topology"} & value.keys():
            # Not resolved: in a model hub's folder, config.json is a link into a folder of blobs.
            name = Path(abspath(file)).parent.name if file.name == "config.json" else file.stem
            return _from_config(value, printable(name) or "model", given)
        for key in filter(given.__contains__, _CONFIG_ONLY):
            raise BadInput("applies to a config, and this is a topology", _flag(key))
        if not {"topology", "options"} & value.keys():
            return Input(_case(from_json(Topology, value), given))
        case = from_json(Case, value)
        planned = _case(case.topology, vars(case.options) | given)
        return Input(case if planned.options == case.options else planned)
    except BadInput as error:
        raise error.in_file(str(file)) from None


def _from_config(config: dict[str, Any], name: str, given: dict[str, Any]) -> Input:
    from multikv_models.declare import declare

    asked = {key: given.pop(key) for key in _CONFIG_ONLY if key in given}
    asked.setdefault("engine", "vllm.cpp" if given.get("policy") == "published" else "vllm")
    try:
        declared = declare(config, name, draft_tokens=given.get("draft_tokens", 0), **asked)
    except BadInput as error:
        if error.field in (*_CONFIG_ONLY, "draft_tokens"):
            raise BadInput(error.cause, _flag(error.field)) from None
        raise
    defaults = {"max_len": min(declared.max_len, DEFAULT_MAX_LEN)}
    if given.get("prefix_caching"):
        defaults["checkpoint_blocks"] = declared.checkpoint_blocks
    case = _case(declared.topology, defaults | given)
    limit = f"the model's own limit is {declared.max_len:,} tokens"
    return Input(case, (*declared.assumptions, limit))


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _case(topology: Topology, given: Mapping[str, Any]) -> Case:
    check_page_sizes(topology)
    policy = given.get("policy", "vllm" if topology.groups is None else "published")
    if policy == "published" and topology.groups is None:
        raise BadInput("is needed by --policy published; try --policy vllm", "groups")
    defaults = {
        "policy": policy,
        "layout": "pools" if policy == "published" else "block",
        "memory_bytes": DEFAULT_MEMORY,
        "max_len": DEFAULT_MAX_LEN,
    }
    return Case(topology=topology, options=Options(**{**defaults, **given}))
