"""The policies `published` and `vllm`, in time linear in the caches."""

from collections.abc import Sequence
from dataclasses import dataclass

from multikv_contract import IncompatiblePages, Options
from multikv_optimized.sizes import Form, Grouping, Member, ceil_div, forms_of, split_by


def published_groups(members: list[Member], names: Sequence[Sequence[str]]) -> Grouping:
    """The groups that a topology publishes."""
    forms = dict(members)
    groups = [[(name, forms[name]) for name in group] for group in names]
    for number, group in enumerate(groups):
        _require_one_bucket(group, f"group {number}")
    return groups


def vllm_groups(members: list[Member], options: Options) -> Grouping:
    """The default grouping of vLLM 0.35.0."""
    buckets = split_by("table", members)
    if len(buckets) == 1:
        return buckets
    if not options.hybrid:
        forms: dict[str, Form] = {}
        for side in split_by("replicated", members):
            is_one_bucket = len({form.table for _, form in side}) == 1
            forms.update(side if is_one_bucket else _promoted(side, "hybrid is false"))
        members = [(name, forms[name]) for name, _ in members]
        buckets = split_by("table", members)
        if len(buckets) == 1:
            return buckets
    if options.layout == "block" and len({form.page for _, form in members}) > 1:
        return _packed(buckets)
    return _uniform(members)


def _require_one_bucket(group: list[Member], subject: str) -> None:
    first, first_form = group[0]
    for name, form in group:
        if form.table != first_form.table:
            raise IncompatiblePages(
                f"{subject}: {first!r} ({first_form}) and {name!r} ({form}) cannot share a table"
            )


def _promoted(members: list[Member], reason: str) -> list[Member]:
    """One group, in which windows and chunks keep all."""
    subject = f"{reason}, so all caches must form one group"
    forms = forms_of(members)
    full = next((form for form in forms if form.keep == "all"), None)
    if full is None:
        raise IncompatiblePages(f"{subject}: no cache keeps 'all', to give it a block size")
    block_tokens = full.cache.block_tokens
    promoted = {}
    for form in forms:
        if form.cache.kind != "state" and form.keep in ("window", "chunk"):
            if form.cache.tokens_per_row > block_tokens:
                raise IncompatiblePages(
                    f"{subject}: a block of {block_tokens} tokens "
                    f"would hold no row of {form.cache.name!r}"
                )
            promoted[form] = _keeping_all(form, block_tokens)
    group = [(name, promoted.get(form, form)) for name, form in members]
    _require_one_bucket(group, subject)
    return group


def _keeping_all(old: Form, block_tokens: int) -> Form:
    new = old.changed(keep="all", span=None, block_tokens=block_tokens, page_bytes=None)
    lost_its_padding = old.page > old.content and new.page == new.content
    if old.cache.page_bytes or lost_its_padding:
        return new.changed(page_bytes=max(old.page, new.content))
    return new


@dataclass(slots=True)
class _Bucket:
    """A bucket, split into one column for each page size."""

    members: list[Member]
    columns: Grouping
    length: int
    even: bool

    @classmethod
    def of(cls, members: list[Member]) -> "_Bucket":
        columns = split_by("page", members)
        length = max(map(len, columns))
        return cls(members, columns, length, even=length * len(columns) == len(members))

    @property
    def first(self) -> Form:
        return self.members[0][1]

    def parts(self, depth: int | None) -> int:
        return ceil_div(self.length, depth) if depth and self.even else 1

    def first_part_bytes(self, parts: int) -> int:
        return sum(ceil_div(len(column), parts) * column[0][1].page for column in self.columns)

    def deal(self, parts: int) -> Grouping:
        """Deals out the lines that run across the columns. No part is left empty."""
        if parts == 1:
            return [self.members]
        lines: Grouping = [[] for _ in range(self.length)]
        for column in self.columns:
            for line, member in zip(lines, column, strict=False):
                line.append(member)
        return [
            [member for line in lines[part::parts] for member in line]
            for part in range(min(parts, self.length))
        ]


def _packed(split: Grouping) -> Grouping:
    buckets = [_Bucket.of(members) for members in split]
    depth = _depth([bucket for bucket in buckets if bucket.even])
    flexible = ("state", "ring") if depth else ("state", "ring", "window")
    target = max(
        bucket.first_part_bytes(
            bucket.length if bucket.first.keep in flexible else bucket.parts(depth)
        )
        for bucket in buckets
    )
    groups = []
    for bucket in buckets:
        parts = bucket.parts(depth)
        if bucket.first.keep in flexible:
            # The target counts a page of this bucket's first column, so at least one fits.
            parts = max(parts, ceil_div(len(bucket.members), target // bucket.first.page))
        groups += bucket.deal(parts)
    return groups


def _depth(even: list[_Bucket]) -> int | None:
    """The depth that pads the even buckets least.

    A bucket no longer than a depth has one part, so each bucket is visited only for the depths
    below its length: the whole search is linear in the caches.
    """
    floor = max((bucket.length for bucket in even if len(bucket.columns) > 1), default=None)
    if floor is None:
        return None
    longer = [bucket.length for bucket in even]
    padded = {}
    for depth in range(floor, max(longer) + 1):
        longer = [length for length in longer if length > depth]
        parts = len(even) - len(longer) + sum(ceil_div(length, depth) for length in longer)
        padded[depth] = parts * depth
    return min(reversed(padded), key=padded.__getitem__)


def _uniform(members: list[Member]) -> Grouping:
    forms = forms_of(members)
    largest = max(forms, key=lambda form: form.page)
    resized = {}
    for form in forms:
        if form.page == largest.page:
            resized[form] = form
        elif form.keep != "state" and largest.page % form.page == 0:
            resized[form] = _grown(form, largest)
        elif form.cache.kind != "latent":
            resized[form] = form.changed(page_bytes=largest.page)
        else:
            reason = f"{_mismatch(form, largest)}, and a latent cannot be padded"
            keeps = {form.keep for form in forms}
            if "window" in keeps and "chunk" not in keeps:
                return [_promoted(members, reason)]
            raise IncompatiblePages(f"{reason}; layout 'block' allows pages of several sizes")
    buckets = split_by("table", [(name, resized[form]) for name, form in members])
    size = _group_size(buckets)
    groups = []
    for bucket in buckets:
        parts = ceil_div(len(bucket), size)
        groups += [bucket[part::parts] for part in range(parts)]
    return groups


def _grown(form: Form, largest: Form) -> Form:
    grown = form.changed(block_tokens=form.cache.block_tokens * (largest.page // form.page))
    if grown.page != largest.page:
        raise IncompatiblePages(
            f"{_mismatch(form, largest)}: blocks of {grown.cache.block_tokens} tokens "
            f"would give it {grown.page} bytes; layout 'block' allows pages of several sizes"
        )
    return grown


def _mismatch(form: Form, largest: Form) -> str:
    return (
        f"the page of {form.cache.name!r} ({form.page} bytes) cannot grow "
        f"to that of {largest.cache.name!r} ({largest.page} bytes)"
    )


def _group_size(buckets: Grouping) -> int:
    counted = [
        bucket
        for bucket in buckets
        if not all(form.keep == "window" and form.cache.draft for _, form in bucket)
    ]
    lengths = [len(bucket) for bucket in counted or buckets]
    shortest, longest = min(lengths), max(lengths)
    return longest if 2 * longest < 3 * shortest else shortest
