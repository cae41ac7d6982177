"""`python -m multikv_optimized.kernels.compile`: builds the Triton kernels without a GPU.

It rehearses each workload with launches noted and not run, so what it compiles is specialized
exactly as the store would launch it.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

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
H100 = 90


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
        if self.spilled and self.architecture == H100:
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


class Form(NamedTuple):
    """A specialization: how Triton sees each argument and option, and a launch that has it."""

    traits: frozenset[tuple[str, object]]
    workload: str
    launch: "Launch"


class Forms(dict[object, Form]):
    """Each specialization once, with the first workload that launches it."""

    def note(self, workload: str, launch: "Launch") -> None:
        import triton

        triton.runtime.driver.set_active(_Driver(H100))
        *_, bind = launch.kernel.function.device_caches[H100]
        names, specialization, options = bind(**launch.arguments)
        key = launch.kernel.name, *specialization, *sorted(options.items())
        if key not in self:
            traits = frozenset((*zip(names, specialization, strict=True), *options.items()))
            arguments = {name: _hollow(value) for name, value in launch.arguments.items()}
            self[key] = Form(traits, workload, launch._replace(arguments=arguments))

    def rehearse(self, name: str, workload: Callable[[Backend], None]) -> None:
        """In both precisions."""
        from multikv_optimized.kernels.gpu.runtime import intercepted

        def note(launch: "Launch") -> None:
            self.note(name, launch)
            for result in set(launch.kernel.writes) - {"data", "memory"}:
                launch.arguments[result].zero_()

        with intercepted(note):
            workload(_Rehearsal("cuda"))
            workload(_Rehearsal("cuda", precision="cache"))


def _hollow(argument: object) -> object:
    """Of a tensor the compiler sees only its dtype and alignment, so its pool need not be kept."""
    import torch

    if not isinstance(argument, torch.Tensor):
        return argument
    return torch.empty(2, dtype=argument.dtype)[bool(argument.data_ptr() % 16) :]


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


_jobs: list[tuple["Launch", int]] = []  # a kernel cannot be pickled, so workers inherit these


def _build_job(number: int) -> Build:
    return build(*_jobs[number])


def check(forms: Sequence[Form], architectures: Sequence[int], *, tuned: bool = True) -> int:
    """Compiles, prints the largest needs of each kernel and then the faults, and counts those.

    Shapes that are `tuned` for have a table for each workload, and may not spill on sm_90.
    """
    _jobs[:] = [(form.launch, each) for form in forms for each in architectures]
    cores = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as workers:
        builds = workers.map(_build_job, range(len(_jobs)))
        rows: dict[tuple[str, str], list[list[Build]]] = {}
        faults = []
        for _, workload, launch in forms:
            found = list(islice(builds, len(architectures)))
            rows.setdefault((workload if tuned else "all", launch.kernel.name), []).append(found)
            for one in found:
                if fault := (one if tuned else replace(one, spilled=0)).fault:
                    where = f"{workload} · {launch.kernel.name} · sm_{one.architecture}"
                    faults.append(f"{where}: {fault}")
    table = Table("workload", "kernel", "forms", box=None)
    for architecture in architectures:
        table.add_column(f"sm_{architecture}", justify="right")
    for (workload, kernel), own in rows.items():
        table.add_row(Text(workload), kernel, str(len(own)), *map(_most, zip(*own, strict=True)))
    Console(width=110).print(table)
    click.echo("K: KiB of shared memory; r: registers; s: bytes spilled")
    click.echo("\n".join([*faults, f"{len(forms)} specializations, {len(faults)} faults"]))
    return len(faults)


def _most(builds: Sequence[Build]) -> str:
    needs = ((one.shared, one.registers, one.spilled) for one in builds)
    shared, registers, spilled = map(max, zip(*needs, strict=True))
    return f"{-(-shared // 1024)}K {registers}r {spilled}s"


def _largest(forms: Sequence[Form]) -> list[Form]:
    """Of each kernel, on fp8 pages and on others, the one with most shared memory on sm_90."""
    largest = {}
    for form in sorted(forms, key=lambda form: build(form.launch, H100).shared):
        largest[form.launch.kernel.name, bool(form.launch.arguments.get("FP8"))] = form
    return list(largest.values())


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--sample", is_flag=True, help="For sm_80 and sm_100, only the largest forms.")
def main(workloads: tuple[str, ...], sample: bool) -> None:
    """Compile the kernels for sm_80, sm_90 and sm_100, and check what they need.

    A WORKLOAD is module:function, and the function takes a backend. By default they are layers of
    real models. Exits with 1 if a kernel does not compile, needs too much shared memory, or spills
    registers on sm_90.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    if paths.obstacle("cuda") == paths.NO_TRITON:
        raise click.UsageError(paths.NO_TRITON)
    from multikv_optimized.kernels.layers import LAYERS

    try:
        chosen = {name: resolve_name(name) for name in workloads}
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="WORKLOADS") from None
    forms = Forms()
    for name, workload in (chosen or {layer.name: layer.rehearse for layer in LAYERS}).items():
        forms.rehearse(name, workload)
    every = list(forms.values())
    faults = check(every, [H100] if sample else list(SHARED_LIMITS))
    if sample:
        faults += check(_largest(every), [each for each in SHARED_LIMITS if each != H100])
    raise SystemExit(1 if faults else 0)


if __name__ == "__main__":
    main()
