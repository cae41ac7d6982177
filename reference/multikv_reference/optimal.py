"""The `optimal` policy: try every grouping, and keep the one that wastes least."""

from collections.abc import Iterator, Sequence

from multikv_contract import Cache, IncompatiblePages, Options, Unsupported
from multikv_reference.grouping import Groups
from multikv_reference.placement import block_width
from multikv_reference.sizes import blocks_needed, buckets, table_key

MOST_CACHES = 9


def optimal_groups(caches: Sequence[Cache], options: Options) -> Groups:
    """Fewest bytes for a request; then fewest groups; then the narrowest block; then the first."""
    limit = options.max_groups or len(caches)
    if len(buckets(caches)) > limit:
        raise IncompatiblePages(f"the caches need {len(buckets(caches))} groups, not {limit}")
    if len(caches) > MOST_CACHES:
        raise Unsupported(f"the reference tries every grouping of at most {MOST_CACHES} caches")

    def cost(groups: Groups) -> tuple[int, int, int]:
        blocks = sum(blocks_needed(group[0], options) for group in groups)
        return blocks * block_width(groups), len(groups), block_width(groups)

    return min((groups for groups in groupings(caches) if len(groups) <= limit), key=cost)


def groupings(caches: Sequence[Cache]) -> Iterator[Groups]:
    """Each cache in turn joins a group that it can share a table with, or else starts one."""
    if not caches:
        yield []
        return
    *earlier, last = caches
    for groups in groupings(earlier):
        for i, group in enumerate(groups):
            if table_key(group[0]) == table_key(last):
                yield [*groups[:i], [*group, last], *groups[i + 1 :]]
        yield [*groups, [last]]
