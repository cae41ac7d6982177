"""Users' text and long lists, made fit for a message."""

_MOST_CHANGES = 12


def printable(text: str) -> str:
    r"""Text that cannot move a terminal's cursor, start a line or reorder its neighbours.

    >>> print(printable("a\x1b[2J\nb é"))
    a\x1b[2J\nb é
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(changes: tuple[str, ...] | list[str], most: int = _MOST_CHANGES) -> list[str]:
    """The first changes, and how many more there are."""
    more = len(changes) - most
    return [*changes[:most], *([f"and {more} more"] if more > 0 else [])]


def known_first(reasons: list[str], most: int) -> list[str]:
    """Every reason that is a known failure, and then the first of the others.

    >>> known_first(["a", "b", "the known failure c"], 1)
    ['the known failure c', 'a', 'and 1 more']
    """
    known = [reason for reason in reasons if "known failure" in reason]
    return [*known, *listed([reason for reason in reasons if reason not in known], most)]
