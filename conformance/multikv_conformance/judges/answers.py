"""What only an allocator's own answers show, and no trace: hits, refusals and a step's shape."""

from multikv_conformance.measures import requests_that_fit, underestimated_groups, with_late_blocks
from multikv_conformance.trace.driver import Answer, Driver
from multikv_conformance.verdict.finding import Finding, Mismatch, mismatch
from multikv_contract import Admit, Batch, Fork, Options, Plan, Resume
from multikv_reference.tables import first_seen
from multikv_reference.tracing import Tables


def check_answer(subject: str, answer: Answer, driver: Driver, options: Options) -> None:
    """The driver has yet to record it."""
    event, outcome = answer.event, answer.outcome
    if isinstance(event, Admit | Resume) and "error" not in outcome:
        if isinstance(event, Admit):
            most = len(event.prompt) - 1
        else:
            most = len(driver.requests[event.request].tokens)
        most, hit = most * options.prefix_caching, outcome.get("hit")
        if hit is None or not 0 <= hit <= most:
            rule = "A hit needs prefix caching, and leaves a new prompt a token to compute."
            raise mismatch("allocate", subject, "hit", f"0 to {most}", hit, rule)
    if isinstance(event, Batch) and "error" not in outcome:
        starts = [len(driver.requests[chunk.request].tokens) for chunk in event.chunks]
        tokens, groups = sum(len(chunk.tokens) for chunk in event.chunks), len(driver.groups)
        shapes = {
            "starts": (starts, outcome["starts"]),
            "table rows": ([len(starts)] * groups, [len(table) for table in outcome["tables"]]),
            "slots": ([tokens] * groups, [len(slots) for slots in outcome["slots"]]),
        }
        for field, (expected, got) in shapes.items():
            if expected != got:
                rule = "A step continues each request, with a table row and slots in every group."
                raise mismatch("allocate", subject, field, expected, got, rule)


def check_unchanged(subject: str, before: Tables, after: Tables, *, may_release: bool) -> None:
    """The tables around a refusal."""
    for name, tables in before.items():
        pairs = zip(tables, after[name], strict=True)
        if after[name] != tables and not (may_release and all({*b} <= {0, *a} for a, b in pairs)):
            rule = "A refusal changes nothing."
            raise mismatch("allocate", subject, f"tables of {name}", tables, after[name], rule)


def check_full(subject: str, answer: Answer, driver: Driver, plan: Plan, options: Options) -> None:
    """An allocator that still holds blocks behind a window may need a step's worth more."""
    if _is_late(driver, plan):
        plan = with_late_blocks(plan, options)
    fit = 0 if underestimated_groups(plan) else requests_that_fit(plan)
    running = sum(not history.preempted for history in driver.requests.values())
    running += isinstance(answer.event, Admit | Resume | Fork)
    if answer.outcome["error"] == "pool_full" and running <= fit:
        difference = f"refused with pool_full at {running} requests, though {fit} fit"
        rule = "As many requests of max_len as really fit must run."
        held = (
            f"{name}, at {len(history.tokens)} tokens, has the tables"
            f" {[list(map(int, driver.allocator.block_table(name, g))) for g in driver.groups]}"
            for name, history in driver.requests.items()
        )
        story = f"free blocks of each group: {answer.outcome['free']}", *held
        raise Mismatch(Finding("allocate", subject, difference, rule, story))


def _is_late(driver: Driver, plan: Plan) -> bool:
    for name, history in driver.requests.items():
        for number, group in zip(driver.groups, plan.groups, strict=True):
            first = first_seen(group.keep, group.span, len(history.tokens) - history.drafts)
            if any(driver.allocator.block_table(name, number)[: first // group.block_tokens]):
                return True
    return False
