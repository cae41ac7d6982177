"""Hits, against what the engine's stated policy had no need to evict."""

from collections import defaultdict
from dataclasses import dataclass

from multikv_conformance.trace.shadow import Live, Shadow
from multikv_contract import trace


@dataclass(frozen=True, slots=True)
class Kept:
    """A prefix stays while each pool's count of taken blocks is within `until`."""

    until: list[int]
    why: str
    once: bool = False  # a request that goes on from it may supersede it


class Reuse:
    """`_paged` has each prefix that was ever computed, and until when its pages are certain."""

    def __init__(self, shadow: Shadow, policy: trace.Reuse) -> None:
        self._shadow, self._policy = shadow, policy
        pools = zip(shadow.header.pools, shadow.reserved, strict=True)
        self._sizes = self._until = [pool.blocks - len(reserved) for pool, reserved in pools]
        self._kept: dict[int, Kept] = {}
        self._paged: dict[int, list[int] | None] | None = None
        self._paged = {} if "junction" in policy.keeps else None
        self._points: dict[str, dict[int, str]] = {}  # of each request that adds to the cache
        self._grown: set[str] = set()
        self._coming: defaultdict[int, list[tuple[str, int, int, str]]] = defaultdict(list)

    def lost(self, live: Live, hit: int, *, first: bool) -> tuple[int, str] | None:
        """The longer hit that was due to a request, and why. It begins, perhaps not `first`."""
        if live.given.media and not self._policy.media:
            return None
        unit, ahead, limit = self._policy.unit, self._policy.ahead, live.given.max_hit
        most = len(live.given.tokens) - max(1, ahead)
        longest = min(most, most if limit is None else limit) - self._policy.margin
        lengths = range(longest // unit * unit, 0, -unit)
        points: dict[int, str] = {}
        if live.name not in self._grown:
            self._points[live.name] = points
        if first and "prompt" in self._policy.keeps:
            points[most // unit * unit] = "the end of its prompt"
        if first and "end" in self._policy.keeps:
            points[(len(live.given.tokens) - ahead) // unit * unit] = "the end of its prompt"
        if first and self._paged is not None:
            length = next((n for n in lengths if live.tags[n + ahead] in self._paged), 0)
            if length > hit and self._is_within(self._paged[live.tags[length + ahead]]):
                points.setdefault(length, "where it parted from an earlier request")
        for length in lengths:
            kept = self._kept.get(live.tags[length + ahead])
            if kept and self._is_within(kept.until):
                if kept.once:
                    del self._kept[live.tags[length + ahead]]
                return (length, kept.why) if length > hit else None
        return None

    def computed(self, live: Live) -> None:
        """Its last chunk is in the cache once its step has ended."""
        unit, ahead = self._policy.unit, self._policy.ahead
        points = self._points.get(live.name)
        start, end = (max(0, at - self._policy.margin) for at in (live.start, live.length))
        for length in range(start // unit * unit + unit, end + 1, unit):
            if length + ahead >= len(live.tags):
                break
            tag, why = live.tags[length + ahead], ""
            if self._paged is not None:
                self._paged.setdefault(tag, None)
            if points is not None and length + ahead <= len(live.given.tokens):
                why = "in its prompt" if "all" in self._policy.keeps else points.get(length, "")
                self._coming[live.step].append((live.name, length, tag, why))

    def done(self, step: int) -> None:
        for name, length, tag, why in self._coming.pop(step, ()):
            if name in self._points:
                if self._paged is not None:
                    self._paged[tag] = self._until
                if why:
                    told = f"{name} computed these {length} tokens by step {step}, {why}"
                    self._kept[tag] = Kept(self._until, told, once=why.startswith("the end"))
        if len(self._kept) > 2 * sum(self._sizes):  # more than the pool could hold
            self._kept.clear()
        if self._paged is not None and len(self._paged) > 2 * sum(self._sizes):
            self._paged = None

    def left(self, live: Live, *, finished: bool) -> None:
        """It has ended. Where nothing is released early, its output is kept too."""
        unit, groups = self._policy.unit, self._shadow.groups
        self._grown.discard(live.name)
        whole = "all" in self._policy.keeps and all(group.keep == "all" for group in groups)
        if self._points.pop(live.name, None) is not None and finished and whole:
            for length in range(unit, len(live.tokens) - self._policy.ahead + 1, unit):
                if length > len(live.given.tokens):
                    told = f"{live.name} computed these {length} tokens, in its output"
                    self._kept[live.tags[length + self._policy.ahead]] = Kept(self._until, told)

    def counted(self, free: tuple[int, ...]) -> None:
        """All blocks that are free now are taken before any that is released later."""
        if self._policy.lru:
            self._until = [sum(pair) for pair in zip(self._shadow.taken, free, strict=True)]

    def grew(self, name: str) -> None:
        """Once its prompt has grown, a request's keys may rest on a token that it dropped."""
        self._grown.add(name)
        self._points.pop(name, None)
        self.forget()

    def forget(self) -> None:
        """After a preemption, a reset or a failed load, nothing is due."""
        self._kept, self._paged = {}, self._paged and dict.fromkeys(self._paged)
        self._coming.clear()

    def _is_within(self, until: list[int] | None) -> bool:
        if until is None:
            return False
        return all(taken <= most for taken, most in zip(self._shadow.taken, until, strict=True))
