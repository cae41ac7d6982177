"""hatchling, with one more option: `pip install . --config-settings install=light`.

An extra can only add requirements, and the light install takes some away. The option chooses which
of pyproject.toml's dependency groups the wheel requires. Its files are the same.
"""

import os
import tomllib
from pathlib import Path
from typing import Any

from hatchling import build
from hatchling.build import build_sdist, get_requires_for_build_editable
from hatchling.metadata.plugin.interface import MetadataHookInterface

__all__ = ["build_editable", "build_sdist", "build_wheel", "get_requires_for_build_editable"]

Settings = dict[str, Any] | None
_CHOICE = "_MULTIKV_INSTALL"  # hatchling loads this file again for the hook, and passes no settings


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _choose(config_settings)
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _choose(config_settings)
    return build.build_editable(wheel_directory, config_settings, metadata_directory)


def _choose(settings: Settings) -> None:
    install = (settings or {}).get("install", "full")
    if install not in ("full", "light"):
        raise SystemExit(f"multikv: --config-settings install: {install!r} is not full or light")
    if install == "light" and Path("PKG-INFO").exists():
        raise SystemExit("multikv: an sdist's requirements are fixed; install light from a clone")
    os.environ[_CHOICE] = install


class Requirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads(Path(self.root, "pyproject.toml").read_text("utf-8"))
        groups = project["dependency-groups"]
        is_light = os.environ.get(_CHOICE) == "light"
        metadata["dependencies"] = groups["light"] + ([] if is_light else groups["heavy"])
