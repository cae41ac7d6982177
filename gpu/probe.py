"""`python -m gpu.probe PATH`: prints what the machine has, or exits with what it lacks."""

import sys
from importlib import import_module

from gpu.carried import PREPARE, WHEELS


def _require(modules: tuple[str, ...], advice: str) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            sys.exit(f"{module} cannot be imported: {' '.join(str(error).split())}. {advice}")


def main(path: str) -> None:
    _require(("numpy", "torch"), "The machine must have it.")
    from multikv_optimized.paths import obstacle

    if reason := obstacle("cuda" if path == "cuda" else "interpreter"):
        sys.exit(reason + "; --rehearse needs no GPU" * (path == "cuda"))
    carried = "click", "rich", "pydantic", "pytest", "xdist", "transformers"
    _require(carried, f"Run `{PREPARE}` where there is a network, and bring {WHEELS.name}/.")
    if path == "cuda":  # this builds Triton's C module, once for all the stages
        import_module("triton").runtime.driver.active.get_current_target()
    from benchmarks.figures import hardware

    print(hardware("cuda" if path == "cuda" else "cpu"))


if __name__ == "__main__":
    main(sys.argv[1])
