"""A release of vLLM, and when each default that shapes its cache changed.

The dates are read from the source of every minor release from `OLDEST` to `MODELLED`.
"""

import re
from dataclasses import dataclass
from typing import Literal

from multikv_contract import BadInput

OLDEST, MODELLED = 17, 35

Change = Literal[
    "capacity from concurrency",
    "room for a whole video",
    "DeepSeek-V4 in slots by page size",
    "a pipeline one step ahead",
    "packed sparse rows on SM120",
    "tokens in flight",
    "DeepSeek-V4 unpadded",
    "latent blocks in steps of 128",
    "prefix caching with states",
    "larger steps from 160 GiB",
    "async with a draft model",
    "DeepSeek-V4 checked as allocated",
    "block 0 held back",
    "blocks a whole number of kernel pages apart",
    "fp8 for GLM-5 on SM100",
    "fp8 for GLM-5.3-Flash on SM100",
    "smaller steps on GB10",
    "async with any drafter",
    "blocks of 64",
    "sized after warm-up",
    "rows without rotary on SM120",
    "blocks fitted to the drafter",
]

_SINCE: dict[Change, int] = {
    "capacity from concurrency": 20,
    "room for a whole video": 22,
    "DeepSeek-V4 in slots by page size": 23,
    "packed sparse rows on SM120": 24,
    "tokens in flight": 26,
    "DeepSeek-V4 unpadded": 27,
    "latent blocks in steps of 128": 27,
    "prefix caching with states": 28,
    "larger steps from 160 GiB": 28,
    "async with a draft model": 28,
    "DeepSeek-V4 checked as allocated": 29,
    "block 0 held back": 29,
    "blocks a whole number of kernel pages apart": 32,
    "fp8 for GLM-5 on SM100": 32,
    "fp8 for GLM-5.3-Flash on SM100": 33,
    "smaller steps on GB10": 33,
    "async with any drafter": 33,
    "a pipeline one step ahead": 34,
    "blocks of 64": 34,
    "sized after warm-up": 34,
    "rows without rotary on SM120": 34,
    "blocks fitted to the drafter": 35,
}

_VERSION = re.compile(r"v?0\.(\d{1,3})(?:\.\d{1,3})*(\.?(?:rc|dev)\d*)?(?:[.+-][\w.+-]{1,60})?")


@dataclass(frozen=True)
class Release:
    """`minor` is the release whose defaults apply.

    A nightly build is named after the last release, and holds the work on the next.

    >>> Release.named("v0.27.1").minor, Release.named("0.32.0rc1.dev7+g1a2b").minor
    (27, 33)
    """

    name: str = f"0.{MODELLED}.0"
    minor: int = MODELLED
    nightly: bool = False

    @classmethod
    def named(cls, text: str) -> "Release":
        match = _VERSION.fullmatch(text.strip().lower())
        if not match:
            raise BadInput(f"must be a version such as 0.27.1, not {text!r:.60}", "vllm_version")
        nightly = bool(match[2])
        return cls(match[0].removeprefix("v"), int(match[1]) + nightly, nightly)

    def has(self, change: Change) -> bool:
        return self.minor >= _SINCE[change]

    @property
    def caveat(self) -> str | None:
        """How far its figures can be trusted."""
        if self.minor < OLDEST:
            return f"vLLM before 0.{OLDEST}: the defaults are those of 0.{OLDEST}"
        if self.minor > MODELLED:
            return f"vLLM after 0.{MODELLED}: the defaults and grouping are those of 0.{MODELLED}.0"
        if self.nightly:
            return f"a build between 0.{self.minor - 1} and 0.{self.minor}, taken as the later"
        return None
