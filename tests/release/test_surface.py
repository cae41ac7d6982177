"""The public API of docs/api.md, and the commands, against the pinned surface.txt."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import click

from multikv_cli.main import main

HERE = Path(__file__).parent
ROW = re.compile(r"^\| `(multikv_[\w.]+)` \| ([^|]+) \|", re.MULTILINE)


def public_names():
    for name, listed in ROW.findall((HERE.parents[1] / "docs" / "api.md").read_text("utf-8")):
        module, names = import_module(name), re.findall(r"`(\w+)`", listed)
        names = module.__all__ if names == ["__all__"] else names
        assert sorted(getattr(module, "__all__", names)) == sorted(names), name
        yield from ((f"{name}.{each}", getattr(module, each)) for each in names)


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def is_ours(kind):
    return kind.__module__.startswith("multikv")


def class_lines(name, kind):
    bases = [b.__name__ for b in kind.__mro__[1:] if issubclass(b, Exception) and is_ours(b)]
    is_made = inspect.isfunction(kind.__init__) and not getattr(kind, "_is_protocol", False)
    yield name + (signature(kind.__init__) if is_made else "") + "".join(f" < {b}" for b in bases)
    fields = {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    if issubclass(kind, dict):
        yield from (f"{name}[{key!r}]" for key in kind.__annotations__)
    members = {
        k: v for base in reversed(kind.__mro__) if is_ours(base) for k, v in vars(base).items()
    }
    for key, member in members.items():
        if not key.startswith("_") and key not in fields:
            value = f" = {member!r}" if isinstance(member, str) else ""
            yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else value}"


def python_lines():
    for name, value in public_names():
        value = get_args(value)[0] if get_origin(value) is Annotated else value
        if inspect.isclass(value):
            yield from class_lines(name, value)
        elif inspect.isroutine(value):
            yield name + signature(value)
        elif get_origin(value) is Literal or isinstance(value, (tuple, dict)):
            yield f"{name}: {', '.join(get_args(value) or value)}"
        else:
            yield name


def command_lines(name, command):
    yield name
    for parameter in command.params:
        choices = getattr(parameter.type, "choices", ())
        spellings = "/".join(parameter.opts + parameter.secondary_opts)
        yield f"{name} {spellings} {'|'.join(choices)}".strip()
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            yield from command_lines(f"{name} {each}", command.get_command(context, each))


def surface():
    return sorted([*python_lines(), *command_lines("multikv", main)])


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set((HERE / "surface.txt").read_text("utf-8").splitlines()), set(surface())
    assert sorted(pinned - found) == [], "released programs rely on these"
    assert sorted(found - pinned) == [], "to make these public for good, add them to surface.txt"


def test_what_the_api_page_says_of_miniatures():
    from multikv_models.forward import load_model
    from multikv_models.miniatures import MINIATURES

    miniature = MINIATURES["glm-miniature"]
    assert miniature.name == miniature.topology.name == "glm-miniature"
    model = load_model(miniature)
    assert signature(model.forward) == "(chunks, step, index, store)"
    assert signature(model.uncached_outputs) == "(tokens)"
