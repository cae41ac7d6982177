"""`python -m multikv_optimized.kernels.compile`: builds the Triton kernels without a GPU.

It rehearses each workload with launches noted and not run, so what it compiles is specialized
exactly as the store would launch it.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from multikv_contract import Backend
from multikv_optimized import OptimizedBackend, paths

if TYPE_CHECKING:
    from multikv_optimized.kernels.gpu.runtime import Launch

SHARED_LIMITS = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
"""The shared memory that one program may have, by compute capability."""
_TENSOR_MEMORY_COLUMNS = 512
_MUST_NOT_SPILL = 90


@dataclass(frozen=True)
class Build:
    """One specialization on one architecture. Sizes are bytes; `spilled` is each thread's."""

    architecture: int
    shared: int = 0
    registers: int = 0
    spilled: int = 0
    error: str = ""

    @property
    def fault(self) -> str:
        if self.shared > (limit := SHARED_LIMITS[self.architecture]):
            return f"needs {self.shared} bytes of shared memory, and there are {limit}"
        if self.spilled and self.architecture == _MUST_NOT_SPILL:
            return f"spills {self.spilled} bytes of registers"
        return self.error


class _Rehearsal(OptimizedBackend):
    """The GPU's path over the CPU's memory."""

    device = "cpu"

    def _require_path(self) -> paths.Path:
        return "cuda"


@dataclass(frozen=True)
class _Driver:
    """All that Triton asks of a driver in order to compile."""

    architecture: int

    def get_current_device(self) -> int:
        return self.architecture

    def get_current_stream(self, device: int) -> None:
        return None

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def _specialization(launch: "Launch") -> str:
    import triton

    triton.runtime.driver.set_active(_Driver(_MUST_NOT_SPILL))
    *_, bind = launch.kernel.function.device_caches[_MUST_NOT_SPILL]
    _, specialization, options = bind(**launch.arguments)
    return repr((launch.kernel.name, specialization, options))


def launches_of(workloads: dict[str, Callable[[Backend], None]]) -> list[tuple[str, "Launch"]]:
    """One launch of each specialization, with the first workload that makes it."""
    from multikv_optimized.kernels.gpu.runtime import intercepted

    distinct: dict[str, tuple[str, Launch]] = {}
    for name, workload in workloads.items():

        def note(launch: "Launch", name: str = name) -> None:
            distinct.setdefault(_specialization(launch), (name, launch))
            for result in set(launch.kernel.writes) - {"data", "memory"}:
                launch.arguments[result].zero_()

        with intercepted(note):
            workload(_Rehearsal("cuda"))
    return list(distinct.values())


def build(launch: "Launch", architecture: int) -> Build:
    import triton

    triton.runtime.driver.set_active(_Driver(architecture))
    try:
        binary = launch.kernel.function.run(grid=launch.grid, warmup=True, **launch.arguments)
    except Exception as error:  # Triton's passes raise anything
        return Build(architecture, error=f"does not compile: {error}\n{error.__cause__ or ''}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.findall(rf"{word}:(\d+)", usage)[0]) for word in ("REG", "STACK"))
    columns = getattr(binary.metadata, "tmem_size", 0) or 0
    excess = f"needs {columns} columns of tensor memory" if columns > _TENSOR_MEMORY_COLUMNS else ""
    return Build(architecture, binary.metadata.shared, registers, stack, excess)


_launches: list[tuple[str, "Launch"]] = []


def _build_everywhere(number: int) -> list[Build]:
    return [build(_launches[number][1], architecture) for architecture in SHARED_LIMITS]


def _report(builds: list[list[Build]]) -> int:
    """Prints the largest needs of each kernel of each workload, then the faults; counts them."""
    rows: dict[tuple[str, str], list[list[Build]]] = {}
    for (workload, launch), found in zip(_launches, builds, strict=True):
        rows.setdefault((workload, launch.kernel.name), []).append(found)
    table = Table("workload", "kernel", "forms", box=None)
    for architecture in SHARED_LIMITS:
        table.add_column(f"sm_{architecture}", justify="right")
    faults = []
    for (workload, kernel), forms in rows.items():
        cells = []
        for column in zip(*forms, strict=True):
            shared, registers, spilled = (
                max(getattr(one, need) for one in column)
                for need in ("shared", "registers", "spilled")
            )
            cells.append(f"{-(-shared // 1024)}K {registers}r {spilled}s")
            where = f"{workload} · {kernel} · sm_{column[0].architecture}"
            faults += [f"{where}: {one.fault}" for one in column if one.fault]
        table.add_row(Text(workload), kernel, str(len(forms)), *cells)
    console = Console(width=110)
    console.print(table)
    click.echo("K: KiB of shared memory; r: registers; s: bytes spilled")
    click.echo("\n".join([*faults, f"{len(builds)} specializations, {len(faults)} faults"]))
    return len(faults)


@click.command()
@click.argument("workloads", nargs=-1)
def main(workloads: tuple[str, ...]) -> None:
    """Compile the kernels for sm_80, sm_90 and sm_100, and check what they need.

    A WORKLOAD is module:function, and the function takes a backend. By default they are layers of
    the miniatures and of real models. Exits with 1 if a kernel does not compile, needs too much
    shared memory, or spills registers on sm_90.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    if paths.obstacle("cuda") == paths.NO_TRITON:
        raise click.UsageError(paths.NO_TRITON)
    from multikv_optimized.kernels.layers import LAYERS

    try:
        chosen = {name: resolve_name(name) for name in workloads}
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="WORKLOADS") from None
    _launches[:] = launches_of(chosen or {layer.name: layer.rehearse for layer in LAYERS})
    cores = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as workers:
        builds = list(workers.map(_build_everywhere, range(len(_launches))))
    raise SystemExit(1 if _report(builds) else 0)


if __name__ == "__main__":
    main()
