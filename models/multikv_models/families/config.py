"""Typed reading of a `config.json`. Every error names the field by its whole path."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from multikv_contract import BadInput
from multikv_contract.errors import suggestion
from multikv_contract.limits import MAX_CONFIG_NUMBER, MAX_LAYERS
from multikv_contract.quantities import TOKENS

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """One JSON object of a config. A field that is read without a default must be there.

    >>> text = Config({"text_config": {"head_dim": 16.0}}).section("text_config")
    >>> text.number("head_dim")
    16
    >>> text.number("hidden_size")
    Traceback (most recent call last):
    multikv_contract.errors.BadInput: text_config.hidden_size: is missing
    """

    fields: Mapping[str, object]
    path: str = ""

    def __contains__(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def first(self, *keys: str) -> str:
        """Which of a field's names the config uses; the first if it uses none."""
        return next((key for key in keys if key in self), keys[0])

    def error(self, key: str, cause: str) -> BadInput:
        return BadInput(cause, self.path + key)

    def number(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_CONFIG_NUMBER
    ) -> int:
        value = self._value(key, default)
        if isinstance(value, str):
            with suppress(BadInput):
                value = TOKENS.read(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int):
            raise self.error(key, f"must be a whole number, not {_shown(value)}")
        if value < least:
            raise self.error(key, f"must be at least {least}, not {_shown(value)}")
        if value > most:
            raise self.error(key, f"is more than the limit of {most:,}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """A number that may be 0."""
        return self.number(key, default, least=0)

    def factor(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.error(key, f"must be a number, not {_shown(value)}")
        if not 0 < value <= MAX_CONFIG_NUMBER:
            raise self.error(key, f"must be above 0 and at most {MAX_CONFIG_NUMBER:,}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._value(key, default)
        if value not in (True, False):
            raise self.error(key, f"must be true or false, not {_shown(value)}")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._value(key, default)
        if not isinstance(value, str):
            raise self.error(key, f"must be text, not {_shown(value)}")
        return value

    def choice(self, key: str, meanings: Mapping[str, T], default: str | None = None) -> T:
        """What the field's word means."""
        word = self.text(key, default)
        if word not in meanings:
            hint = suggestion(word, meanings) or f"; it can be {', '.join(meanings)}"
            raise self.error(key, f"{_shown(word)} is not understood{hint}")
        return meanings[word]

    def section(self, key: str) -> "Config":
        """A nested object. An absent one is empty."""
        value = self._value(key, {})
        if not isinstance(value, Mapping):
            raise self.error(key, f"must be an object, not {_shown(value)}")
        return Config(value, f"{self.path}{key}.")

    def each(self, key: str, read: Callable[["Config", str], T]) -> list[T]:
        """The items of a list, or the letters of a pattern, each read as a field would be."""
        items = self._value(key, None)
        if not isinstance(items, list | tuple | str):
            raise self.error(key, f"must be a list, not {_shown(items)}")
        if len(items) > MAX_LAYERS:
            raise self.error(key, f"is longer than the limit of {MAX_LAYERS:,}")
        listed = Config({f"[{place}]": item for place, item in enumerate(items)}, self.path + key)
        return [read(listed, place) for place in listed.fields]

    @property
    def layers(self) -> int:
        return self.number("num_hidden_layers", most=MAX_LAYERS)

    def numbers(self, key: str) -> set[int]:
        """A list of layer numbers. An absent one is empty."""
        return set(self.each(key, Config.number)) if key in self else set()

    def per_layer(self, key: str, read: Callable[["Config", str], T]) -> list[T]:
        """A list's item for each layer. Items past the last layer are the draft layers'."""
        layers, items = self.layers, self.each(key, read)
        if len(items) < layers:
            raise self.error(key, f"has {len(items)} entries for {layers} layers")
        return items[:layers]

    def layer_choices(self, key: str, meanings: Mapping[str, T]) -> list[T]:
        return self.per_layer(key, lambda items, place: items.choice(place, meanings))

    def _value(self, key: str, default: object) -> object:
        if key in self:
            return self.fields[key]
        if default is None:
            raise self.error(key, "is missing")
        return default


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    text = repr(value) if isinstance(value, str) else json.dumps(value, default=repr)
    return text if len(text) <= 60 else text[:59] + "…"
