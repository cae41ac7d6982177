"""The process of the `multikv` command."""

import os
import sys


def run() -> None:
    from multikv_cli.signals import handle, interrupt

    handle(interrupt)
    # Closed streams are filled, or a file would pass for one.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    from multikv_cli.main import main

    if not _runs_a_backend(sys.argv[1:]) or not hasattr(os, "fork"):
        main()
    from multikv_cli.supervisor import supervise

    supervise(lambda supervision: main.main(obj=supervision))


def _runs_a_backend(words: list[str]) -> bool:
    """`serve` is left out, for its client sees it die."""
    names_one = any(word.startswith("--backend") for word in words)
    return "check" in words[:2] or (names_one and words[0] != "serve")


if __name__ == "__main__":
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]  # `python -m` would take a user's queue.py for Python's
    run()
