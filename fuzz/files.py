"""Files and flags, through the real commands: what is accepted is then planned or judged."""

from pathlib import Path
from random import Random

from click.testing import CliRunner

from fuzz import seeds
from fuzz.spoil import damaged, saved, spoilt
from multikv_cli.main import main
from multikv_conformance.golden.shipped import FOLDER
from multikv_conformance.suite.known import read_known_failures
from multikv_conformance.suite.selection import matches
from multikv_contract import LEVELS, BadInput

_AMOUNTS = ("--memory", "--max-len", "--step-tokens", "--draft-tokens", "--max-groups")
_CONFIG_FLAGS = (
    ["--engine", "vllm.cpp"],
    ["--kv-dtype", "fp8"],
    ["--kv-dtype", "fp32"],
    ["--tp", "2"],
    ["--tp", "16"],
    ["--draft-tokens", "2"],
    ["--block-tokens", "256"],
    ["--prefix-caching"],
)
_SERVED = 40
_KNOWN = b"# ours\nglm-ring/store/*  # not ported\n*/forward\n\ngenerated/[ai]*/?*#x\n"


def topology(random: Random, folder: Path) -> str:
    value = spoilt(random, seeds.topology(random), seeds.OPTIONAL_FIELDS)
    (folder / "topology.json").write_bytes(saved(random, value))
    return _plan(random, folder / "topology.json", [])


def config(random: Random, folder: Path) -> str:
    original, donor = random.choice(seeds.configs()), random.choice(seeds.configs())
    value = spoilt(random, original, donor)
    if random.randrange(4) == 3:
        value = {"text_config": value}
    (folder / "config.json").write_bytes(saved(random, value))
    flags = random.sample(_CONFIG_FLAGS, random.randrange(3))
    return _plan(random, folder / "config.json", [word for flag in flags for word in flag])


def quantity(random: Random, folder: Path) -> str:
    parts = ("0", "1", "4", "128", "9" * 9, ",000", "_", ".", ".5", "e", "-", " ", "٣", "²")
    units = ("", "", "k", "M", "G", "b", "GiB", " tb", "kib")
    text = "".join(random.choices(parts, k=random.randint(1, 3))) + random.choice(units)
    flag = f"{random.choice(_AMOUNTS)}={text}"
    return _plan(random, seeds.ROOT / "examples" / "hybrid.json", [flag], page=folder / "page")


def known_failures(random: Random, folder: Path) -> str:
    data = _KNOWN.decode().encode(random.choice(("utf-8", "utf-8-sig", "utf-16")))
    (folder / "known").write_bytes(damaged(random, data))
    try:
        globs = read_known_failures(folder / "known")
    except BadInput:
        return "bad input"
    return "listed" if any(matches("glm-ring/store/mixed", glob) for glob in globs) else "read"


def case(random: Random, folder: Path) -> str:
    """Most cases stop at the allocate level, since the later ones take a hundred times as long."""
    original = seeds.case(random)
    levels = LEVELS[: random.choice((2, 2, 3, 3, 3, 3, 4, 4, 5))]
    expect = {level: original["expect"][level] for level in levels if level in original["expect"]}
    value = original | {"expect": expect if len(levels) < 5 or random.randrange(2) else None}
    part = random.choice([key for key in ("topology", "options", "events") if key in value] + [""])
    if part:
        value[part] = spoilt(random, value[part], seeds.OPTIONAL_FIELDS)
    else:
        value = spoilt(random, value, seeds.OPTIONAL_FIELDS)
    path = folder / random.choice(("case.json", "case.jsonl"))
    path.write_bytes(saved(random, value))
    command = random.choice(("check", "check", "update", "diff"))
    if command == "diff":
        return _run("diff", str(path), str(FOLDER / "glm-ring.json"))
    before, outcome = path.read_bytes(), _run("golden", command, str(path))
    if command == "update" and path.read_bytes() != before:
        assert outcome == "done"
        assert _run("golden", "check", str(path)) != "bad input"
    return outcome


def workload(random: Random, folder: Path) -> str:
    """The reference keeps the rules on any workload that is accepted."""
    value, _ = seeds.served(random.randrange(_SERVED))
    part = random.choice(("workload", "workload", "options"))
    value = value | {part: spoilt(random, value[part])}
    (folder / "case.json").write_bytes(saved(random, value))
    path = str(folder / "case.json")
    return _run("golden", "check", path, "--backend", "reference", never="· allocate ·")


def trace(random: Random, folder: Path) -> str:
    lines = list(seeds.served(random.randrange(_SERVED))[1])
    for at in random.sample(range(len(lines)), random.randint(1, 2)):
        lines[at] = random.choice((spoilt(random, lines[at]), random.choice(lines)))
    (folder / "trace.jsonl").write_bytes(saved(random, *lines))
    return _run("audit", str(folder / "trace.jsonl"))


def _plan(random: Random, path: Path, flags: list[str], page: Path | None = None) -> str:
    """A plan of our own backends keeps the invariants, so it is never a mismatch."""
    flags += ["--policy", random.choice(("vllm", "published", "optimal"))]
    flags += ["--layout", random.choice(("block", "pools", "layer"))]
    flags += ["--backend", random.choice(("optimized", "reference"))]
    html = ["--html", str(page or path.with_suffix(".html"))]
    return _run("plan", str(path), *flags, *random.choice(([], ["--json"], ["--no-hybrid"], html)))


def _run(*words: str, never: str = "Traceback") -> str:
    """Any exception escapes. So does one that a judge took for the backend's, and reported."""
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert "A backend answers valid input" not in result.output, result.output
    assert never not in result.output, result.output
    assert "Invariant" not in result.stderr, result.output
    if result.stderr.startswith("multikv: ") and result.exit_code == 2:
        assert result.stderr.count("\n") == 1, result.stderr
    return ("done", "refused or failed", "bad input")[result.exit_code]
