"""Reading and writing topologies and cases. The only module that needs pydantic."""

import dataclasses
import math
import re
from collections.abc import Callable
from functools import cache
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator

from multikv_contract.case import Case
from multikv_contract.errors import BadInput, suggestion
from multikv_contract.fields import FORMAT_VERSION
from multikv_contract.json_text import parse_json, read_json, read_text, within_memory
from multikv_contract.sequences import SequenceCase
from multikv_contract.topology import KvCache, Topology

__all__ = ["from_json", "read_cases", "read_topology", "to_json"]

T = TypeVar("T")
_TAGS = ("multikv", "name", "layer", "kind", "op")
# An engine that does not declare these is never told of them.
_OPT_IN = ("parts", "scales_last", "head_major", "transposed", "replicated", "dcp_size")
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_COLLECTIONS = ("list", "tuple", "dict")
_KEYS_SOUGHT = 32
_SCALARS = (int, str, bool, float)


def read_topology(path: str | PathLike[str]) -> Topology:
    """The topology in a JSON file. Raises `BadInput`."""
    try:
        return from_json(Topology, read_json(Path(path)))
    except BadInput as error:
        raise error.in_file(str(path)) from None


def read_cases(path: str | PathLike[str]) -> dict[str, Case]:
    """The cases of a golden file, each under its place: `file`, or `file:line` in a .jsonl."""
    return _read_cases(path, lambda value: from_json(Case, value))


def read_any_cases(path: str | PathLike[str]) -> dict[str, Case | SequenceCase]:
    """As `read_cases`, and a case that names a checkpoint is a life cycle of sequences."""

    def read(value: object) -> Case | SequenceCase:
        names_checkpoint = isinstance(value, dict) and {"checkpoint", "setup"} & value.keys()
        return from_json(SequenceCase, value) if names_checkpoint else from_json(Case, value)

    return _read_cases(path, read)


def _read_cases(path: str | PathLike[str], read: Callable[[object], T]) -> dict[str, T]:
    whole, suffix = read_text(Path(path)), Path(path).suffix.lower()
    texts = {str(path): whole}
    # A pipe has no suffix, so its first line tells.
    if suffix == ".jsonl" or (suffix != ".json" and re.match(r"\s*\{.*\}[ \t]*\n\s*\{", whole)):
        lines = enumerate(whole.split("\n"), start=1)
        texts = {f"{path}:{number}": line for number, line in lines if line.strip()}
    if not texts:
        raise BadInput("holds no case", file=str(path))
    if suffix == ".jsonl" and next(iter(texts.values())).strip() in ("[", "{"):
        raise BadInput("must hold one whole case on each line, and no list", file=str(path))
    cases = {}
    for place, text in texts.items():
        try:
            cases[place] = read(parse_json(text))
        except BadInput as error:
            raise error.in_file(place) from None
    return cases


def from_json(kind: type[T], value: object) -> T:
    """A JSON value as one of the contract's types, or `BadInput` about its first fault."""
    if kind in (Topology, Case, SequenceCase):
        check_version(value, "multikv")
    if kind is Case and isinstance(value, dict) and "topology" in value:
        check_version(value["topology"], "topology.multikv")
    return _validated(kind, value, strict=False)


def from_answer(kind: type[T], value: object) -> T:
    """As `from_json`, for what a program wrote: 4.0 and "4" are not 4, and unknown keys pass."""
    return _validated(kind, value, strict=True)


@within_memory()
def _validated(kind: type[T], value: object, *, strict: bool) -> T:
    try:
        return cast(T, _validator(cast(type, kind), strict)(value))
    except ValidationError as error:
        problems = error.errors(include_url=False)
        # A misspelt key is reported both as unknown and as missing: the first says more.
        unknown = [problem for problem in problems if problem["type"] in _UNKNOWN_KEY]
        raise _bad_input(kind, value, (unknown or problems)[0]) from None


def to_json(value: object, *, defaults: bool = False) -> Any:
    """One of the contract's values as JSON. A field at its default is left out.

    With `defaults`, only a field that has no value is.

    >>> from multikv_contract import Chunk
    >>> to_json(Chunk("a", (7, 8))), to_json(Chunk("a", (7, 8)), defaults=True)["drafts"]
    ({'request': 'a', 'tokens': [7, 8]}, 0)
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {key: to_json(item, defaults=defaults) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item, defaults=defaults) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {}
    for name, default in _defaults(cast(type, type(value))):
        unwritten = None if defaults and name not in _OPT_IN else default
        if (item := getattr(value, name)) != unwritten:
            fields[name] = to_json(item, defaults=defaults)
    if isinstance(value, KvCache) and value.value_dim == value.key_dim and not defaults:
        del fields["value_dim"]
    return fields


def json_schema(kind: type) -> dict[str, Any]:
    """The JSON Schema of a format, as multikv writes it."""
    schema = TypeAdapter(kind).json_schema()
    for definition in [schema, *schema.get("$defs", {}).values()]:
        properties = definition.get("properties", {})
        tags = [tag for tag in ("multikv", "kind", "op") if tag in properties]
        if tags:
            definition["required"] = tags + definition.get("required", [])
        properties.get("value_dim", {}).pop("default", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


@cache
def _validator(kind: type, strict: bool) -> Callable[[object], object]:
    schema = _adjusted(TypeAdapter(kind).core_schema, strict)
    return SchemaValidator(schema).validate_python


def _adjusted(schema: Any, strict: bool) -> Any:
    """The schema with collections that stop at their first fault: a million cost gigabytes."""
    if isinstance(schema, list):
        return [_adjusted(item, strict) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: _adjusted(item, strict) for key, item in schema.items()}
    if strict and schema.get("type") == "function-before" and inner["schema"]["type"] == "int":
        return inner["schema"] | {"strict": True}
    if strict and "extra_fields_behavior" in inner:
        inner["extra_fields_behavior"] = "ignore"
    return inner | {"fail_fast": True} if schema.get("type") in _COLLECTIONS else inner


def check_version(value: object, field: str) -> None:
    if not isinstance(value, dict):
        raise BadInput("must be a JSON object", field.rpartition(".")[0])
    if "multikv" not in value:
        raise _missing(field, value, f"is missing; it gives the format version, {FORMAT_VERSION}")
    version = value["multikv"]
    if isinstance(version, (int, float)) and FORMAT_VERSION < version < math.inf:
        cause = f"format version {version} is newer than this release, which reads {FORMAT_VERSION}"
        raise BadInput(cause, field)


@cache
def _defaults(kind: type) -> list[tuple[str, object]]:
    """Each field in written order, with the value at which it is left out. A tag has none."""
    defaults: dict[str, object] = {}
    for field in dataclasses.fields(kind):
        factory = field.default_factory
        defaults[field.name] = field.default if factory is dataclasses.MISSING else factory()
    tags: list[tuple[str, object]] = [(t, dataclasses.MISSING) for t in _TAGS if t in defaults]
    return tags + [(name, default) for name, default in defaults.items() if name not in _TAGS]


def _missing(field: str, record: dict[str, object], cause: str) -> BadInput:
    """About a tag. It is read before the other keys, so a misspelling of it is sought here."""
    parent, _, tag = field.rpartition(".")
    for key in islice(record, _KEYS_SOUGHT):
        if hint := suggestion(key, [tag]):
            return BadInput(f"is not a field here{hint}", key).inside(parent)
    return BadInput(cause, field)


def _bad_input(kind: type, value: object, problem: ErrorDetails) -> BadInput:
    field = _field_path(value, problem["loc"])
    context = problem.get("ctx", {})
    if isinstance(context.get("error"), BadInput):
        return cast(BadInput, context["error"]).inside(field)
    if problem["type"] in _UNKNOWN_KEY:
        key = str(problem["loc"][-1])
        definitions = json_schema(kind)
        records = [definitions, *definitions.get("$defs", {}).values()]
        known = {name for record in records for name in record.get("properties", ())}
        hint = "" if key in known else suggestion(key, sorted(known))
        return BadInput(f"is not a field here{hint}", field)
    if problem["type"] in ("missing", "string_too_short"):
        return BadInput("is missing" if problem["type"] == "missing" else "is empty", field)
    if problem["type"].startswith("union_tag"):
        tag = context["discriminator"].strip("'")
        if "tag" not in context:
            return _missing(tag, problem["input"], "is missing").inside(field)
        cause = f"must be one of {context['expected_tags']}, not {context['tag']!r:.60}"
        return BadInput(cause + _nearest(context["tag"], context["expected_tags"]), tag).inside(
            field
        )
    if problem["type"] == "value_error":
        return BadInput(str(context["error"]), field)
    if problem["type"] == "less_than_equal":
        return BadInput(f"is more than the limit of {context['le']:,}", field)
    if problem["type"] == "string_too_long":
        return BadInput(f"is longer than the limit of {context['max_length']:,} letters", field)
    hint = _nearest(problem["input"], context.get("expected", ""))
    cause = problem["msg"].replace("Input should", "must").replace("a valid tuple", "a list")
    if problem["type"].startswith(("dataclass", "model_attributes", "dict_type")):
        cause = "must be a JSON object"
    if problem["type"].startswith(("int_", "finite_number")):
        cause = "must be a whole number"
    return BadInput(f"{cause}, not {problem['input']!r:.60}{hint}", field)


def _nearest(word: object, quoted_words: str) -> str:
    return suggestion(str(word), re.findall("'(.+?)'", quoted_words))


def _field_path(value: object, location: tuple[int | str, ...]) -> str:
    """pydantic's location as a path in the file, which has no step for a union's member."""
    path = ""
    for depth, part in enumerate(location, start=1):
        if isinstance(value, list) and isinstance(part, int):
            path, value = f"{path}[{part}]", value[part]
        elif isinstance(value, dict):
            is_member = part in (value.get("kind"), value.get("op"))
            if not is_member and (part in value or depth == len(location)):
                path, value = f"{path}.{part}", value.get(part)
    return path.removeprefix(".")
