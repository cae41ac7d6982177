"""Packages that SGLang imports for its server, tokenizers and GPUs, and its cache never calls."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from pydantic_core import core_schema

PACKAGES = (
    *("IPython", "aiohttp", "compressed_tensors", "fastapi", "gguf", "openai"),
    *("partial_json_parser", "sentencepiece", "starlette", "torchvision", "tvm_ffi", "uvicorn"),
)
# Its own module, whose image processors need a real torchvision as they are imported.
_PROCESSORS = "sglang.srt.managers.multimodal_processor"


class _Hollow(type):
    """A class that has every public attribute, each another such class."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, member := _Hollow(name, (_Anything,), {}))
        return member


class _Anything(metaclass=_Hollow):
    """Serves as a base class, an annotation or a decorator."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __init_subclass__(cls, **_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)

    def __call__(self, decorated: object = None, *_: object, **__: object) -> object:
        return decorated

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> object:
        return core_schema.any_schema()


class _Package(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, member := _Hollow(name, (_Anything,), {}))
        return member


class _Finder(MetaPathFinder, Loader):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_ours = name == _PROCESSORS or name.partition(".")[0] in self._names
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Package(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def stand_in() -> None:
    """Makes those of `PACKAGES` importable that are not installed."""
    sys.meta_path.insert(0, _Finder([name for name in PACKAGES if find_spec(name) is None]))
