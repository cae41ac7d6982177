"""A nearly full pool, crossed with hits, several groups, equal and unequal blocks, and refusals.

Each story is told many times, with small changes, since an engine's order of eviction is its own.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

from multikv_conformance.cases.scenarios import Scenario
from multikv_conformance.cases.script import Script, text
from multikv_conformance.cases.topologies import kv, published, state
from multikv_contract import Admit, Batch, Cache, Fork, Free, Topology

_BLOCK, _PREFIX, _MAX_LEN = 4, 16, 24
_KEEPS = (
    *("all", "all all", "all window", "window all", "all chunk", "all state", "state all"),
    *("all ring", "all window window", "all window state"),
)


def small_models() -> Iterator[Topology]:
    """A group for each word of `_KEEPS`. No window ends where a block does."""
    for words, equal in product(_KEEPS, (True, False)):
        keeps = words.split()
        sizes = [_BLOCK] * len(keeps) if equal else [_BLOCK, 2 * _BLOCK, 2][: len(keeps)]
        if equal or len(keeps) > 1:
            groups = [[_cache(n, *pair)] for n, pair in enumerate(zip(keeps, sizes, strict=True))]
            yield published("-".join([*keeps, "equal" if equal else "unequal"]), *groups)


def _cache(layer: int, keep: str, size: int) -> Cache:
    if keep == "state":
        return state(layer, block_tokens=size)
    span = {"window": (7, 7, 10)[layer], "chunk": 3 * size}.get(keep)
    fields = {"heads": 1, "key_dim": 8, "dtype": "float16", "block_tokens": size}
    return kv("attn", layer, keep=keep, span=span, **fields)


def _run(script: Script, request: str, says: tuple[int, ...]) -> bool:
    """Whether there was room to start the request, and to compute what it says."""
    script.texts[request] = says
    if request not in script.requests and not script.attempt(Admit(request, says)):
        return False
    return script.attempt(Batch((script.chunk(request, len(says)),)))


def _leave(script: Script, request: str) -> None:
    if request in script.requests:
        script.do(Free(request))


def returning(script: Script, *, taken: int, stays: bool) -> None:
    """Another request evicts part of a prefix. Then one returns for part of it, and one for all."""
    _run(script, "a", text(1, _PREFIX))
    if stays:  # its full attention stays held, and its windows and states move on
        _run(script, "a", text(1, _PREFIX + 3))
    else:
        script.do(Free("a"))
    _run(script, "x", text(2, taken))
    _leave(script, "x")
    lengths = (_PREFIX // 2, _PREFIX) if taken % (2 * _BLOCK) else (_PREFIX, _PREFIX - _BLOCK)
    for length in lengths:
        _run(script, "b", text(1, length) + text(3, 1))
        _leave(script, "b")


def sharing(script: Script, *, by: str, leaves: str) -> None:
    """Two requests share blocks, one leaves, and a third takes all that it can."""
    prefix = text(1, _PREFIX // 2)
    _run(script, "a", prefix)
    if by == "fork":
        script.do(Fork("a", "b"))
    if by == "two hits":
        script.do(Free("a"))
    for number, name in enumerate("ab"):
        _run(script, name, prefix + text(3 + number, 1))
    script.attempt(Admit("c", prefix + text(5, _MAX_LEN - len(prefix))))  # a hit, and then no room
    _leave(script, "c")
    _leave(script, leaves)
    for length in range(_BLOCK, _MAX_LEN + 1, _BLOCK):
        if not _run(script, "x", text(2, length)):
            break
    for number, name in enumerate("ab"):
        if name in script.requests:
            _run(script, name, prefix + text(3 + number, 2))


_OPTIONS = {"max_len": _MAX_LEN, "prefix_caching": True}
PRESSURE = {
    "returning": [
        Scenario(partial(returning, taken=taken, stays=stays), _OPTIONS, requests=1)
        for stays, taken in product((False, True), range(_BLOCK, _MAX_LEN + 1, _BLOCK))
        if not stays or taken <= _PREFIX
    ],
    "sharing": [
        Scenario(partial(sharing, by=by, leaves=leaves), _OPTIONS, requests=1)
        for by, leaves in product(("hit", "two hits", "fork"), "ab")
    ],
}
