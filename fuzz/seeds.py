"""Valid input to start from."""

import json
import runpy
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from multikv_conformance.backends.candidate import THE_REFERENCE
from multikv_conformance.cases.workloads import STYLES, served_case, with_workload
from multikv_conformance.golden.shipped import FOLDER
from multikv_conformance.trace.play import play
from multikv_contract.formats import to_json

ROOT = Path(__file__).parents[1]
MINIATURES = ("glm-miniature", "qwen-miniature", "deepseek-miniature")
_PLANS_ONLY = ("glm-ring", "qwen-ring", "flat-index-is-not-the-paged-slot")

OPTIONAL_FIELDS = {
    "page_bytes": 4096,
    "stride_align": 96,
    "page_align": 64,
    "row_bytes": 40,
    "tokens_per_row": 2,
    "draft": True,
    "keep": "chunk",
    "span": 6,
    "head_major": True,
    "transposed": True,
    "parts": [{"dim": 8, "dtype": "float8_e4m3fn", "scale_group": 4}],
    "padding": 2,
    "precision": "cache",
    "page_layouts": ["head_major"],
    "convolves": False,
    "hybrid": False,
    "max_groups": 3,
    "step_tokens": 8,
    "checkpoint_blocks": 1,
    "waste_at_most": 1.5,
    "borrows": {"borrower": "layers.2.attn"},
}


@cache
def golden(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_text())


def case(random: Random) -> Any:
    return golden(random.choice(_PLANS_ONLY + MINIATURES))


def topology(random: Random) -> Any:
    if random.randrange(2):
        return case(random)["topology"]
    return json.loads((ROOT / "examples" / "hybrid.json").read_text())


@cache
def configs() -> list[Any]:
    """A config for each family, with the geometry of a real model."""
    models: list[Any] = runpy.run_path(str(ROOT / "tests" / "families" / "geometry.py"))["MODELS"]
    return models


@cache
def served(number: int) -> tuple[dict[str, Any], list[Any]]:
    """A case with a generated workload, and the lines of the reference's trace of it."""
    random, backend = Random(number), THE_REFERENCE.backend
    style = random.choice(STYLES)
    roomy, serving = served_case(random, style, None, ["published"], ["block"], backend.offer)
    plan = backend.plan(roomy.topology, roomy.options)
    made = with_workload(random, style, roomy, plan, serving, backend.offer)
    assert made.workload is not None
    plan = backend.plan(made.topology, made.options)
    scheduler = backend.scheduler(made.topology, plan, made.options, serving)
    return to_json(made), to_json([scheduler.header, *play(scheduler, made.workload)])
