"""Type checking each form of a call once, where Triton's interpreter would at every call.

What a builtin asks of the builder follows from its operands' types and its constants, or it could
not be compiled. So Triton makes the first call of each form, and later ones repeat what it asked.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter

Builtin = Callable[..., Any]
_builder, _Tensor = interpreter.interpreter_builder, tl.tensor
_REQUESTS = [name for name in dir(_builder) if name.startswith("create_")]
_SPREADING = ("create_splat", "create_broadcast")
_WHOLE = slice(None)


class _NoForm(Exception):
    """An argument is neither a tensor nor a plain constant."""


def repeated(builtin: Builtin, *, elementwise: bool) -> Builtin:
    """The operands of an `elementwise` builtin are left for numpy to broadcast."""
    known: dict[tuple[object, ...], _Call] = {}

    def call(*arguments: Any, **named: Any) -> Any:
        form: list[object] = [*named]
        handles = []
        try:
            for argument in (*arguments, *named.values()) if named else arguments:
                if type(argument) is _Tensor:
                    form.append(argument.type.name)
                    handles.append(argument.handle)
                else:
                    form.append(argument if type(argument) is int else _form(argument))
        except _NoForm:
            return builtin(*arguments, **named)
        if earlier := known.get(key := tuple(form)):
            return earlier.repeat(handles)
        first = _Call(elementwise)
        result = first.make(builtin, arguments, named)
        if first.is_repeatable:
            known[key] = first
        return result

    return call


def _form(constant: Any) -> object:
    """Equal only for the same constant, unlike 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(constant)
    if constant is None or kind in (int, float, bool, str):
        return repr(constant)
    if kind is slice and constant == _WHOLE:
        return slice
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_form, constant)
    if kind is tl.constexpr:
        return kind, _form(constant.value)
    if isinstance(constant, tl.dtype):
        return kind, constant.name
    raise _NoForm


def _always(_: object) -> bool:
    return True


class _Call:
    """The requests of one call that depend on its tensors.

    Their arguments and results are places in one list: the tensors' handles, and then the rest.
    """

    def __init__(self, elementwise: bool) -> None:
        self._elementwise, self._in_request, self.is_repeatable = elementwise, False, True
        self._values: list[Any] = []
        self._varying: dict[int, int] = {}  # the place of each handle, by its id
        self._requests: list[tuple[str, list[int], int]] = []

    def make(self, builtin: Builtin, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        arguments = tuple(map(self._operand, arguments))
        named = {name: self._operand(argument) for name, argument in named.items()}
        count, as_integer = len(self._values), _Tensor.__index__
        asking = {name: partial(self._ask, name, getattr(_builder, name)) for name in _REQUESTS}

        def read(tensor: Any) -> int:
            self.is_repeatable = False
            return int(as_integer(tensor))

        # Triton writes `if other` for `is not None`, and only its interpreter looks at the number.
        with (
            patch.dict(vars(_builder), asking),
            patch.multiple(_Tensor, __bool__=_always, __index__=read),
            patch.object(interpreter.TensorHandle, "__bool__", _always),
        ):
            result = builtin(*arguments, **named)
        # A result that no request made may have come from the operands' numbers some other way.
        self.is_repeatable &= type(result) is _Tensor and (
            not count or result.handle is None or id(result.handle) in self._varying
        )
        if self.is_repeatable:
            self._result, self._fields = self._place(result.handle), vars(result) | {"handle": None}
        self._values = [None if id(one) in self._varying else one for one in self._values[count:]]
        return result

    def repeat(self, values: list[Any]) -> Any:
        values += self._values
        for name, places, place in self._requests:
            values[place] = getattr(_builder, name)(*map(values.__getitem__, places))
        tensor = object.__new__(_Tensor)
        tensor.__dict__ = self._fields.copy()
        tensor.handle = values[self._result]
        return tensor

    def _operand(self, argument: Any) -> Any:
        """With a handle of its own, or the form of `x * y` would be learnt from `x * x`."""
        if type(argument) is _Tensor:
            argument = _Tensor(copy(argument.handle), argument.type)
            self._varying[id(argument.handle)] = self._place(argument.handle)
        return argument

    def _ask(self, name: str, method: Builtin, *arguments: Any, **named: Any) -> Any:
        if self._in_request:  # the builder calls itself
            return method(*arguments, **named)
        self._in_request = True
        result = method(*arguments, **named)
        self._in_request = False
        assert not named, "the compiler's builder takes its arguments by position"
        if varying := [one for one in arguments if id(one) in self._varying]:
            place = self._place(result)
            if self._elementwise and name in _SPREADING:
                place = self._place(varying[0])
            else:
                self._requests.append((name, [*map(self._place, arguments)], place))
            if result is not None:
                self._varying[id(result)] = place
        return result

    def _place(self, value: Any) -> int:
        if id(value) in self._varying:
            return self._varying[id(value)]
        self._values.append(value)
        return len(self._values) - 1
