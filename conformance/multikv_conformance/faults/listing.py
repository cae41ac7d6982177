"""The list of faults, and the backend that has one of them."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

from multikv_conformance.backends.candidate import METHODS
from multikv_contract import BadInput, Level
from multikv_reference import ReferenceBackend


@dataclass(frozen=True)
class Fault:
    """`part` is the changed level, as `module.name` in this package. Its docstring is the fault.

    `kind` is the level at which the fault showed in the engine that `source` names. Where no
    public report is known, `source` is empty and `kind` is the level at which it would show.
    """

    id: str
    kind: Level
    part: str
    source: str = ""
    valid: bool = False

    def load(self) -> Any:
        module, _, name = self.part.partition(".")
        return getattr(import_module(f"{__package__}.{module}"), name)

    @property
    def summary(self) -> str:
        return str(self.load().__doc__).splitlines()[0]


_LIST = (
    Fault("F01", "plan", "plan.scaled_state", "vLLM 45207"),
    Fault("F02", "plan", "plan.OneLayerGroups", "vLLM 51742", valid=True),
    Fault("F03", "plan", "plan.placeholder_budget", "vllm.cpp 357"),
    Fault("F04", "plan", "plan.even_capacity", "vLLM 40691"),
    Fault("F05", "plan", "plan.without_draft_group"),
    Fault("F06", "allocate", "allocate.WindowNeverFrees", "TensorRT-LLM 14906"),
    Fault("F07", "index", "index.NamelessStates", "vllm.cpp"),
    Fault("F08", "index", "index.SlotByPosition", "vllm.cpp 2445, MaxText 5139"),
    Fault("F09", "index", "index.OneNamePerLayer", "vllm-ascend 11470"),
    Fault("F10", "index", "index.BorrowerOwns", "kvcached 472"),
    Fault("F11", "allocate", "allocate.ForeignBlockSize", "vLLM 56380"),
    Fault("F12", "allocate", "allocate.WrongStateDivisor", "vLLM 55600"),
    Fault("F13", "allocate", "allocate.SnapshotOffBoundary", "vLLM 51113"),
    Fault("F14", "allocate", "allocate.AdmissionIgnoresWindow", "vLLM 40946"),
    Fault("F15", "allocate", "allocate.HitFromOneGroup", "TensorRT-LLM 10875"),
    Fault("F16", "allocate", "allocate.StateSurvivesPreemption", "vLLM 35157"),
    Fault("F17", "allocate", "allocate.HitWithoutRing", "ATOM 1417"),
    Fault("F18", "allocate", "allocate.HashOfRows", "vllm-ascend 10296"),
    Fault("F19", "allocate", "allocate.RefusalLeaks", "SGLang 16067"),
    Fault("F20", "allocate", "allocate.WindowFreedTwice", "SGLang 25805"),
    Fault("F21", "allocate", "allocate.SideCacheOutOfStep", "unslothai/llama.cpp 143"),
    Fault("F22", "store", "store.DenseStride", "vLLM 57477"),
    Fault("F23", "store", "store.NarrowOffsets", "vLLM 47671"),
    Fault("F24", "store", "store.MaskByProduct", "vLLM 35219"),
    Fault("F25", "store", "store.OversizedView", "vLLM 52709"),
    Fault("F26", "store", "store.RingFromZero", "transformers 47708"),
    Fault("F27", "forward", "allocate.RollbackLeavesState", "llama.cpp 26695"),
    Fault("F28", "forward", "store.ShortPromptAsDecode", "vLLM 51483"),
    Fault("F29", "forward", "store.ContinuationAsPrefill", "transformers 45513"),
    Fault("F30", "forward", "store.WindowOfGroup", "vLLM 51756"),
    Fault("F31", "forward", "store.SelectWithinChunk"),
    Fault("F32", "forward", "allocate.InheritedAcceptance", "vLLM 48132"),
)
FAULTS = {fault.id: fault for fault in _LIST}


def find_fault(name: str, field: str) -> Fault:
    """
    >>> find_fault("f8", "FAULT").id
    'F08'
    """
    wanted = "F" + name.upper().removeprefix("F").zfill(2)
    if wanted not in FAULTS:
        cause = f"{name!r} is no fault; they are {min(FAULTS)} to {max(FAULTS)}"
        raise BadInput(cause, field)
    return FAULTS[wanted]


def faulty_backend(name: str) -> object:
    """The reference with one level exchanged. A valid fault is a whole backend of its own."""
    fault = find_fault(name, "--backend")
    if fault.valid:
        return fault.load()(f"fault:{fault.id}")
    backend = ReferenceBackend()
    backend.name = f"fault:{fault.id}"
    setattr(backend, METHODS[cast(Level, fault.part.partition(".")[0])], fault.load())
    return backend
