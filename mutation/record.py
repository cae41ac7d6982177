"""A target's record: a line for each killed mutant, with the check that killed it."""

import gc
import json
import sys
from pathlib import Path

from mutation.mutants import Mutant
from mutation.subject import Subject
from mutation.targets import Target


def read_kills(record: Path) -> dict[str, str]:
    return dict(map(json.loads, record.read_text().splitlines()))


def hunt_into(record: Path, target: Target, mutants: list[Mutant], seconds: float) -> None:
    """Each kill is written at once, so `--again` can go on from a run that was stopped."""
    subject = Subject(target.package, target.path)
    from mutation.hunt import Hunt  # after the subject, which must be the first to import

    for level in target.levels:
        killed = read_kills(record)
        alive = [m for m in mutants if m.id not in killed and target.reaches(level, m.path)]
        if not alive:
            continue
        print(f"  {level}: {len(alive)} mutants", file=sys.stderr)
        paths = {mutant.path for mutant in alive}
        hunt = Hunt(subject, level, paths, target.cases, slow=target.path == "interpreter")
        hunt.check_control(alive[0])
        for mutant in alive:
            if case := hunt.killer(mutant, seconds):
                with record.open("a") as file:
                    file.write(json.dumps([mutant.id, case]) + "\n")
    gc.unfreeze()  # or Triton's bindings report leaks at exit
