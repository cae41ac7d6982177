"""What a backend's declarations mean for its verdict."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product

from multikv_conformance.backends.candidate import METHODS, WORDS, Candidate
from multikv_conformance.declared import LIMITS
from multikv_conformance.verdict.behaviours import BY_KIND, CACHING, KINDS, OF_ABILITY, on_kind
from multikv_conformance.verdict.results import Scope
from multikv_contract import LEVELS, Level
from multikv_contract.errors import suggestion


def declared_scope(candidate: Candidate, wanted: Collection[Level]) -> Scope:
    """All that holds whichever cases it is given, in a run of the `wanted` levels."""
    gaps = [
        f"{word!r} in its {what} means nothing to this release{suggestion(word, WORDS[what])}"
        for what, word in candidate.unknown_words
    ]
    names = [name for name in dir(candidate.backend.part) if name not in METHODS.values()]
    for level, method in METHODS.items():
        if level in names and level not in candidate.levels:
            gaps.append(f"its method {level} is never called; did you mean {method!r}?")
    if candidate.missing_packages:
        reason = f"not installed: {', '.join(candidate.missing_packages)}"
        lost = (level for level in LEVELS if level in wanted and level not in candidate.levels)
        gaps += [f"the level {level} cannot run; {reason}" for level in lost]
    return Scope(candidate.name, lacks=tuple(_lacks(candidate)), gaps=tuple(gaps))


def _lacks(candidate: Candidate) -> Iterator[str]:
    declared: dict[str, Sequence[str]]
    declared = {"levels": candidate.levels, "policies": (*candidate.policies, "own")}
    declared |= {"layouts": candidate.layouts, "abilities": candidate.backend.offer.abilities}
    if {"plan", "index"} & {*candidate.levels}:
        declared["parallelism"] = candidate.parallelism
    for what, words in declared.items():
        if missing := [word for word in WORDS[what] if word not in words]:
            yield f"{what} {', '.join(missing)}"
    yield from (LIMITS[limit] for limit in candidate.limits)


def due_behaviours(candidate: Candidate) -> tuple[str, ...]:
    """Those that the whole allocate level shows on a backend that has all that it declares."""
    limits = {*candidate.limits} | ({"no_unequal"} if "equal_blocks" in candidate.limits else set())
    kinds = [words for kind, words in KINDS.items() if f"no_{kind}" not in limits]
    lacking = set(CACHING) if "no_prefix_caching" in limits else set()
    lacking |= set() if "drafts" in candidate.backend.offer.abilities else {"rejected drafts"}
    return tuple(on_kind(*pair) for pair in product(BY_KIND, kinds) if pair[0] not in lacking)


def declared_behaviours(candidate: Candidate) -> tuple[str, ...]:
    """Those of a scheduler's abilities, and the hits of a backend that says when it caches."""
    abilities = candidate.backend.offer.abilities if candidate.backend.schedules else ()
    names = [name for ability, name in OF_ABILITY.items() if ability in abilities]
    return (*names, *["hits"] * ("caches_at_end" in candidate.limits))
