"""A pasted launch line, sorted into the flags that are modelled, ignored and refused."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import click

from multikv_cli.launch.flags import JSON, MODELLED
from multikv_cli.launch.unmodelled import OTHERS, SHORT, VARIABLES, changes_cache
from multikv_contract import BadInput
from multikv_contract.json_text import parse_json

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([\w.+-]+))?(?:=(.*))?", re.DOTALL)
_VARIABLE = re.compile(r"([A-Z][A-Z0-9_]*)=")
_LAUNCH = re.compile(r"(?:^|\s)vllm\s+serve\s")
_KNOWN = OTHERS | {flag.spelt for flag in MODELLED.values()} | {"--model"}


class LaunchCommand(click.Command):
    """Takes `vllm serve` and its flags among its own. The callback gets those `ignored`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [p for p in self.get_params(ctx) if isinstance(p, click.Option)]
        line = _Line({name: each for each in options for name in each.opts + each.secondary_opts})
        line.sort(list(_words(args)))
        if line.refused and not {"-h", "--help"} & set(args):
            raise BadInput("changes vLLM's cache, and is not modelled", ", ".join(line.refused))
        rest = super().parse_args(ctx, line.words())
        ctx.params["ignored"] = tuple(dict.fromkeys(line.ignored)) or None
        return rest


def _words(args: list[str]) -> Iterator[str]:
    """A line may come whole in quotes, and with the backslashes that continued it."""
    for word in args:
        try:
            words = shlex.split(word) if _LAUNCH.search(word) else [word]
        except ValueError as error:
            raise BadInput(f"the launch line cannot be split: {error}") from None
        yield from (each for each in words if each.strip() != "\\" and not each.isspace())


@dataclass
class _Line:
    own: Mapping[str, click.Option]
    kept: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    dotted: dict[str, dict[str, Any]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)

    def words(self) -> list[str]:
        """For click. A file that the user names stands in for the launch line's model."""
        objects = [f"{flag}={json.dumps(fields)}" for flag, fields in self.dotted.items()]
        return [*self.kept, *objects, "--", *(self.paths or self.models[:1])]

    def sort(self, words: list[str]) -> None:
        for place, word in enumerate(words):
            if word.startswith("vllm.entrypoints.") and words[place - 1] == "-m":
                words[max(place - 2, 0) : place + 1] = ["vllm", "serve"]
        launched = any(words[n : n + 2] == ["vllm", "serve"] for n in range(len(words)))
        while words:
            word = words.pop(0)
            if word == "--":
                self.paths += words
                return
            if word == "vllm" and words[:1] == ["serve"]:
                del words[0]
                self.models += [words.pop(0)] if words and not words[0].startswith("-") else []
            elif launched and (variable := _VARIABLE.match(word)):
                (self.refused if variable[1] in VARIABLES else self.ignored).append(variable[1])
            elif word.startswith("-") and word != "-":
                self._flag(word, words)
            else:
                self.paths.append(word)

    def _flag(self, word: str, words: list[str]) -> None:
        """Takes the flag's values off `words`."""
        match = _FLAG.fullmatch(word)
        flag, negated = self._resolve(match[1]) if match else (word, False)
        key, value = (match[2], match[3]) if match else (None, None)
        option = self.own.get(flag)
        if value is None and words and (flag == "--model" or (option and not option.is_flag)):
            value = words.pop(0)
        if flag == "--model" and value is not None:
            self.models.append(value)
        elif option and key and option.type is JSON:
            self._dotted(flag, key, value or "")
        elif option and not key:
            spelt = option.secondary_opts[0] if negated and option.secondary_opts else flag
            self.kept.append(spelt if value is None else f"{spelt}={value}")
        elif flag in _KNOWN and not option:
            values = list(takewhile(lambda each: not _FLAG.fullmatch(each), words))
            del words[: len(values) if value is None else 0]
            said = value if value is not None else " ".join(values) or not negated
            (self.refused if changes_cache(flag, said) else self.ignored).append(flag)
        else:
            self.kept.append(word)  # for click to refuse

    def _resolve(self, typed: str) -> tuple[str, bool]:
        """The flag that vLLM would take it for, and whether it is its negation."""
        name = "--optimization-level" if re.fullmatch(r"-O\d?", typed) else typed.replace("_", "-")
        name = SHORT.get(name, name).replace("--device-memory-util", "--gpu-memory-util")
        if name in self.own or name in _KNOWN:
            return name, False
        for negation, plain in (
            ("--no-", "--"),
            ("--disable-", "--enable-"),
            ("--enable-", "--disable-"),
        ):
            if (
                name.startswith(negation)
                and (flag := plain + name.removeprefix(negation)) in _KNOWN
            ):
                option = self.own.get(flag)
                return (flag, True) if not option or option.is_flag else (typed, False)
        longer = [flag for flag in _KNOWN if flag.startswith(name)]
        return longer[0] if len(longer) == 1 else typed, False

    def _dotted(self, flag: str, key: str, text: str) -> None:
        """`--speculative-config.method mtp` sets one field."""
        value: object = text
        with suppress(BadInput):
            value = parse_json(text)
        *sections, last = key.replace("-", "_").split(".")
        fields = self.dotted.setdefault(flag, {})
        for section in sections:
            fields = fields.setdefault(section, {})
            if not isinstance(fields, dict):
                raise BadInput(f"sets {section} twice", flag)
        fields[last] = value
