"""From what a user types for a model, be it a file, a folder or a hub id, to its config."""

import json
import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from os.path import abspath, isdir, lexists
from pathlib import Path
from typing import Any, Literal

from multikv_contract import BadInput
from multikv_contract.json_text import read_json, read_text

CONFIG, QUANTIZATION = "config.json", "hf_quant_config.json"

_FOLDED = "quantization_config"
_OURS = {"multikv", "caches", "topology"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.jsonl)", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A JSON object and where it is from. `file` is what an error calls it.

    A config keeps its nulls, since transformers gives an absent field a default instead.
    """

    name: str
    file: str
    fields: dict[str, Any]
    quantization_file: str | None = None
    assumptions: tuple[str, ...] = ()

    @property
    def is_config(self) -> bool:
        """Whether it is a model's config, and not a topology or a case."""
        return not _OURS & self.fields.keys()

    def blame(self, error: BadInput) -> BadInput:
        """The same error, naming the file that its field was read from."""
        if self.quantization_file and error.field.startswith(f"{_FOLDED}."):
            field = error.field.removeprefix(f"{_FOLDED}.")
            return BadInput(error.cause, field, error.file or self.quantization_file)
        return error.in_file(self.file)


def read_source(typed: str | Path) -> Source:
    """A path if there is one, and else a hub id if it reads `owner/model`. Raises `BadInput`.

    As in vLLM, a `config.json` with no `quantization_config` takes the `hf_quant_config.json`
    beside it for one.
    """
    path = Path(typed)
    if not lexists(path) and _HUB_ID.fullmatch(str(typed)):
        return _from_hub(str(typed))
    file = path / CONFIG if isdir(path) else path
    fields = _read(file, str(file))
    if file.name != CONFIG:
        return Source(file.stem, str(file), fields)
    # Not resolved: in the hub's cache, config.json is a link into a folder of blobs.
    source = Source(Path(abspath(file)).parent.name, str(file), fields)
    beside = file.with_name(QUANTIZATION)
    if _lacks_quantization(source) and lexists(beside):
        return _quantized(source, beside, str(beside))
    return source


def _from_hub(hub_id: str) -> Source:
    if find_spec("huggingface_hub") is None:  # it may as well be a mistyped path
        raise _not_on_hub(hub_id, "it needs huggingface-hub, which is not installed")
    config = _fetch(hub_id, CONFIG)
    if config == "absent":
        raise _not_on_hub(hub_id, f"it has no {CONFIG}")
    if config == "unreached":
        raise _not_on_hub(hub_id, "it is not cached, and the hub cannot be reached or refuses")
    shown = f"{hub_id} ({CONFIG})"
    said = f"{hub_id} is no file or folder, and was read as a hub id"
    source = Source(hub_id.split("/")[1], shown, _read(config, shown), assumptions=(said,))
    beside = _fetch(hub_id, QUANTIZATION) if _lacks_quantization(source) else "absent"
    if beside == "absent":
        return source
    if beside == "unreached":
        unsure = f"no {QUANTIZATION}: none is cached, and the hub did not say whether it has one"
        return replace(source, assumptions=(said, unsure))
    return _quantized(source, beside, f"{hub_id} ({QUANTIZATION})")


def _fetch(hub_id: str, name: str) -> Path | Literal["absent", "unreached"]:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(hub_id, name))
    except errors.RemoteEntryNotFoundError:
        return "absent"
    except errors.LocalEntryNotFoundError:
        return "unreached"
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model, or it is private"
    except Exception as error:  # its HTTP client's errors share no base with its own
        cause = f"its {name} cannot be fetched: {' '.join(str(error).split())[:200]}"
    raise _not_on_hub(hub_id, cause)


def _not_on_hub(hub_id: str, cause: str) -> BadInput:
    return BadInput(f"is no file or folder, and as a hub id {cause}", file=hub_id)


def _read(file: Path, shown: str) -> dict[str, Any]:
    try:
        fields = read_json(file)
        if not isinstance(fields, dict):
            kinds = "" if file.name == QUANTIZATION else ": a topology, a case or a config"
            raise BadInput(f"must be a JSON object{kinds}")
        return fields if _OURS & fields.keys() else dict(json.loads(read_text(file)))
    except BadInput as error:
        raise BadInput(error.cause, error.field, shown) from None


def _lacks_quantization(source: Source) -> bool:
    return source.is_config and source.fields.get(_FOLDED) is None


def _quantized(source: Source, file: Path, shown: str) -> Source:
    fields = source.fields | {_FOLDED: _read(file, shown)}
    assumptions = (*source.assumptions, f"quantization as {QUANTIZATION} states it")
    return replace(source, fields=fields, quantization_file=shown, assumptions=assumptions)
