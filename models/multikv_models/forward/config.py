"""A family's config as the installed transformers takes it, and what an older release lacks."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, __version__

from multikv_contract.errors import MissingPackage

_OLDEST, _NEWEST = "5.16", "5.27"
_CAME_LATER = {"glm5_next_text": "5.16.1"}


def family_config(config: Mapping[str, Any]) -> Any:
    """Raises `MissingPackage`, which names the version needed, if transformers lacks the family."""
    fields, family = deepcopy(dict(config)), config["model_type"]
    if family not in CONFIG_MAPPING or _is_older(_OLDEST):
        raise _too_old(family, _CAME_LATER.get(family, _OLDEST))
    # Releases differ in their name for a layer with an indexer. All read a checkpoint's name.
    if kinds := fields.get("layer_types"):
        fields["layer_types"] = ["full_attention" if k == "indexed_attention" else k for k in kinds]
    return AutoConfig.for_model(**fields)


def require_newest(subject: str) -> None:
    if _is_older():
        raise _too_old(subject, _NEWEST)


def version_advice() -> str:
    """The end of a refusal that a newer transformers might not give."""
    return f"; this is transformers {__version__}, and it may need {_NEWEST}" * _is_older()


def _is_older(release: str = _NEWEST) -> bool:
    installed, needed = ([*map(int, each.split(".")[:2])] for each in (__version__, release))
    return installed < needed


def _too_old(subject: str, needed: str) -> MissingPackage:
    return MissingPackage(f"{subject} needs transformers {needed} or later, not {__version__}")
