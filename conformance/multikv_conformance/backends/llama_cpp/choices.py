"""The settings of llama.cpp that a case may state, and the values that generated cases draw."""

from dataclasses import dataclass
from typing import Literal

from multikv_contract.fields import Positive
from multikv_contract.formats import from_answer
from multikv_contract.sequences import Setup

# A value that stands twice is drawn twice as often.
SETTINGS = {
    "unified": (True, False),
    "micro_batch": (8, 16, 32, 64, 512),
    "swa_full": (False, False, False, True),
    "cache": (*["f32"] * 12, "f16", "f16 flash", "f16 flash", "q8_0 flash"),
    "checkpoints": (True, False),
    "all_logits": (True, False),
}


@dataclass(frozen=True)
class Choices:
    """
    checkpoints: a request goes back to its own past by the partial state that llama-server keeps.
    all_logits: it asks for those of every token, and not only of the last and the drafts.
    """

    unified: bool = True
    micro_batch: Positive = 512
    swa_full: bool = False
    cache: Literal["f32", "f16", "f16 flash", "q8_0 flash"] = "f32"
    checkpoints: bool = False
    all_logits: bool = True


def choices_of(setup: Setup) -> Choices:
    return from_answer(Choices, setup.settings)
