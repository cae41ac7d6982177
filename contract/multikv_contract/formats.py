"""Between JSON values and the contract's types. The only module that needs pydantic."""

import dataclasses
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from multikv_contract.case import Case
from multikv_contract.errors import BadInput, suggestion
from multikv_contract.fields import FORMAT_VERSION
from multikv_contract.json_text import parse_json, read_json, read_text
from multikv_contract.topology import KvCache, Topology

T = TypeVar("T")
_TAGS = ("multikv", "name", "layer", "kind", "op")
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def from_json(kind: type[T], value: object) -> T:
    """A JSON value as one of the contract's types, or `BadInput` about its first fault."""
    if kind in (Topology, Case):
        _check_version(value, "multikv")
    if kind is Case and isinstance(value, dict) and "topology" in value:
        _check_version(value["topology"], "topology.multikv")
    try:
        return cast(T, _adapter(cast(type, kind)).validate_python(value))
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key is reported both as unknown and as missing: the first says more.
        unknown = [problem for problem in problems if problem["type"] in _UNKNOWN_KEY]
        raise _bad_input(kind, value, (unknown or problems)[0]) from None


def to_json(value: object) -> Any:
    """One of the contract's values as JSON. A field at its default is left out."""
    if dataclasses.is_dataclass(value):
        fields = sorted(dataclasses.fields(value), key=_written_order)
        return {
            field.name: to_json(getattr(value, field.name))
            for field in fields
            if field.name in _TAGS or not _at_default(value, field)
        }
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    return value


def read_cases(path: Path) -> dict[str, Case]:
    """The cases of a golden file, each under its place: `file`, or `file:line` in a .jsonl."""
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(read_text(path).split("\n"), start=1)
        texts = {f"{path}:{number}": line for number, line in lines if line.strip()}
    else:
        texts = {str(path): read_text(path)}
    if not texts:
        raise BadInput("holds no case", file=str(path))
    cases = {}
    for place, text in texts.items():
        try:
            cases[place] = from_json(Case, parse_json(text))
        except BadInput as error:
            raise error.in_file(place) from None
    return cases


def read_topology(path: Path) -> Topology:
    """The topology in a JSON file."""
    try:
        return from_json(Topology, read_json(path))
    except BadInput as error:
        raise error.in_file(str(path)) from None


def json_schema(kind: type) -> dict[str, Any]:
    """The JSON Schema of a format, as multikv writes it."""
    schema = _adapter(kind).json_schema()
    for definition in [schema, *schema.get("$defs", {}).values()]:
        properties = definition.get("properties", {})
        tags = [tag for tag in ("multikv", "kind", "op") if tag in properties]
        if tags:
            definition["required"] = tags + definition.get("required", [])
        properties.get("value_dim", {}).pop("default", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _check_version(value: object, field: str) -> None:
    if not isinstance(value, dict):
        raise BadInput("must be a JSON object", field.rpartition(".")[0])
    if "multikv" not in value:
        raise BadInput(f"is missing; it gives the format version, {FORMAT_VERSION}", field)
    version = value["multikv"]
    if isinstance(version, int) and version > FORMAT_VERSION:
        cause = f"format version {version} is newer than this release, which reads {FORMAT_VERSION}"
        raise BadInput(cause, field)


def _written_order(field: "dataclasses.Field[Any]") -> int:
    return _TAGS.index(field.name) if field.name in _TAGS else len(_TAGS)


def _at_default(value: object, field: "dataclasses.Field[Any]") -> bool:
    if isinstance(value, KvCache) and field.name == "value_dim":
        return value.value_dim == value.key_dim
    factory = field.default_factory
    default = field.default if factory is dataclasses.MISSING else factory()
    return bool(getattr(value, field.name) == default)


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
            return BadInput("is missing", tag).inside(field)
        cause = f"must be one of {context['expected_tags']}, not {context['tag']!r}"
        return BadInput(cause, tag).inside(field)
    if problem["type"] == "value_error":
        return BadInput(str(context["error"]), field)
    cause = problem["msg"].replace("Input should", "must").replace("a valid tuple", "a list")
    if problem["type"].startswith(("dataclass", "model_attributes", "dict_type")):
        cause = "must be a JSON object"
    if problem["type"].startswith(("int_", "finite_number")):
        cause = "must be a whole number"
    return BadInput(f"{cause}, not {problem['input']!r:.60}", field)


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
