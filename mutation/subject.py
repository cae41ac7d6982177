"""The backend under mutation, imported so that any one of its modules can be exchanged."""

import ast
import linecache
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mutation.mutants import ROOT, Mutant


class Subject:
    """The reference is imported a second time, so that an unmutated reference judges it."""

    def __init__(self, package: str, path: str | None = None) -> None:
        self._folder = ROOT / package / f"multikv_{package}"
        self._package, self._path = package, path
        self._name = "mutated_reference" if package == "reference" else "multikv_optimized"
        self._mutated: dict[Path, str] = {}
        sys.meta_path.insert(0, self)
        self._importers = {name: self._imports(name) for name in self._modules()}
        for file in map(self._file, self._modules()):  # once here, and not in every fork
            _compiled(self._source(file), file)

    def backend(self) -> Any:
        module = import_module(f"{self._name}.backend")
        if self._package == "reference":
            return module.ReferenceBackend()
        return module.OptimizedBackend(self._path)

    def mutate(self, mutant: Mutant) -> None:
        """For good, so only in a forked process. What imports the module is imported again."""
        file = ROOT / mutant.path
        source = self._mutated[file] = mutant.applied(file.read_text(encoding="utf-8"))
        linecache.cache[str(file)] = len(source), None, source.splitlines(True), str(file)
        stale = {self._module_name(file)}
        while more := {n for n, imports in self._importers.items() if imports & stale} - stale:
            stale |= more
        for name in stale & sys.modules.keys():
            parent, _, child = name.rpartition(".")
            del sys.modules[name]
            delattr(sys.modules[parent], child)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self._name:
            return None
        file = self._file(name)
        spec = ModuleSpec(name, self, origin=str(file), is_package=file.stem == "__init__")  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        file = self._file(module.__name__)
        exec(_compiled(self._source(file), file), vars(module))

    def _source(self, file: Path) -> str:
        source = self._mutated.get(file) or file.read_text(encoding="utf-8")
        return source.replace(f"multikv_{self._package}", self._name)

    def _file(self, name: str) -> Path:
        place = self._folder.joinpath(*name.split(".")[1:])
        return place / "__init__.py" if place.is_dir() else place.with_suffix(".py")

    def _module_name(self, file: Path) -> str:
        return ".".join((self._name, *file.relative_to(self._folder).with_suffix("").parts))

    def _modules(self) -> list[str]:
        return [self._module_name(f) for f in self._folder.rglob("*.py") if f.stem != "__init__"]

    def _imports(self, name: str) -> set[str]:
        found: set[str] = set()
        for node in ast.parse(self._source(self._file(name))).body:
            if isinstance(node, ast.ImportFrom):
                found |= {str(node.module), *(f"{node.module}.{a.name}" for a in node.names)}
        return found


@cache
def _compiled(source: str, file: Path) -> CodeType:
    return compile(source, file, "exec")
