"""`multikv plan` for people: as text, and as a page that draws the blocks to scale."""

from collections.abc import Sequence
from dataclasses import dataclass

from multikv_cli.explain.figures import Explanation, keeps, size
from multikv_conformance.answers import COUNTS
from multikv_conformance.reports.terminal import columns
from multikv_conformance.verdict.words import printable
from multikv_contract import Index

Rows = list[list[object]]


@dataclass(frozen=True)
class Notes:
    """Rows to add: `settings` under the options, and `figures` beside the capacity."""

    settings: list[tuple[str, str]]
    figures: list[tuple[str, str]]


def plan_text(stages: Sequence[tuple[Explanation, Index]], notes: Notes) -> str:
    """The plan of one pipeline stage or of several."""
    first = stages[0][0]
    parts = [f"{printable(first.case.topology.name)}\n{columns(_facts(first, notes), '  ')}"]
    for explanation, index in stages:
        if explanation.stage:
            parts.append(explanation.stage)
        parts += [columns(_groups(explanation)), columns(_figures(explanation, index, notes))]
        parts += [columns(_causes(explanation))] if explanation.plan.pages else []
    warnings = dict.fromkeys(w for explanation, _ in stages for w in explanation.warnings())
    return "\n\n".join([*parts, *(printable(f"Warning: {w}") for w in warnings)])


def plan_page(explanation: Explanation, index: Index, notes: Notes) -> str:
    from multikv_conformance.reports.pages import render

    plan = explanation.plan
    widest = max(explanation.block_bytes(group) for group in plan.groups) or 1
    taken = [explanation.block_bytes(group) * group.blocks_per_request for group in plan.groups]
    most_taken = max(taken) or 1
    sizes = dict.fromkeys(page.bytes for page in plan.pages.values())
    colours = {page_size: number % 6 for number, page_size in enumerate(sizes)}
    blocks = [
        {
            "label": f"{number} · {keeps(group)}",
            "width": explanation.block_bytes(group) / widest,
            "filled": explanation.filled(group),
            "request": taken[number] / most_taken,
            "request_size": size(taken[number]),
            "pages": [
                {
                    "name": name,
                    "size": size(plan.pages[name].bytes),
                    "width": plan.pages[name].bytes / explanation.block_bytes(group),
                    "colour": colours[plan.pages[name].bytes],
                }
                for name in sorted(group.caches, key=lambda name: plan.pages[name].offset)
            ],
        }
        for number, group in enumerate(plan.groups)
    ]
    entries: Rows = [
        ["flat index", "cache", "group", "payload", "slot", "offset", "stride", "bytes"]
    ]
    for flat, entry in enumerate(index.entries):
        page = plan.pages[entry.name]
        place = [entry.group.value, entry.payload, entry.slot.value]
        entries.append([flat, entry.name, *place, page.offset, page.stride, page.bytes])
    return render(
        "plan.html",
        title=", ".join(filter(None, [explanation.case.topology.name, explanation.stage])),
        facts=_facts(explanation, notes),
        figures=_figures(explanation, index, notes),
        warnings=list(explanation.warnings()),
        widest=size(widest),
        blocks=blocks,
        groups=_groups(explanation),
        causes=_causes(explanation),
        entries=entries,
    )


def _facts(explanation: Explanation, notes: Notes) -> list[tuple[str, str]]:
    options = explanation.case.options
    sharded = options.dcp_size > 1
    switches = {"prefix caching": options.prefix_caching, "hybrid": options.hybrid}
    return [
        ("policy", explanation.policy),
        ("layout", options.layout),
        ("memory", f"{size(options.memory_bytes)} ({options.memory_bytes:,} bytes)"),
        (
            "tokens",
            f"max-len {options.max_len:,}, step {options.step_tokens:,},"
            f" drafts {options.draft_tokens}",
        ),
        (
            "options",
            ", ".join(f"{name} {'on' if on else 'off'}" for name, on in switches.items())
            + f", checkpoint blocks {options.checkpoint_blocks}",
        ),
        *([("ranks", f"each of {options.dcp_size} in decode context parallelism")] * sharded),
        *notes.settings,
    ]


def _figures(explanation: Explanation, index: Index, notes: Notes) -> list[tuple[str, str]]:
    counts = ", ".join(f"{name} {getattr(index, name):,}" for name in COUNTS)
    headline = f"{index.size:,} caches in {index.num_groups:,} groups"
    blocks, capacity, *rest = explanation.summary().items()
    return [("index", headline), ("counts", counts), blocks, capacity, *notes.figures, *rest]


def _groups(explanation: Explanation) -> Rows:
    plan = explanation.plan
    header = ["group", "keeps", "caches", "block tokens", "blocks/request", "bytes/block", "filled"]
    rows: Rows = [[*header, "blocks", "rule", "first cache"]]
    for number, (group, rule) in enumerate(zip(plan.groups, explanation.rules(), strict=False)):
        used = explanation.group_bytes(group)
        sizes = [len(group.caches), group.block_tokens, group.blocks_per_request, used]
        filled = f"{explanation.filled(group):6.1%}"
        first = "".join(group.caches[:1])
        rows.append([number, keeps(group), *sizes, filled, group.num_blocks, rule, first])
    if plan.num_blocks is not None:  # the groups share the blocks
        for row in rows:
            del row[len(header)]
    return rows


def _causes(explanation: Explanation) -> Rows:
    causes = explanation.causes()
    total = sum(causes.values())
    rows: Rows = [[cause, count, f"{count / total:6.1%}"] for cause, count in causes.items()]
    return [["one request's memory", "bytes", " share"], *rows]
