"""A config's model, narrow and with seeded weights, run over a store."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.utils import hub

from multikv_contract import BadInput, Chunk, Index, Step, Store, Unsupported
from multikv_models.cache.anatomy import Anatomy, Model, failing_as, quietly
from multikv_models.cache.parts import Contents
from multikv_models.cache.transfer import Transfer
from multikv_models.forward.config import version_advice
from multikv_models.forward.weights import seed_weights
from multikv_models.miniatures import VOCABULARY, awkward
from multikv_models.own.config import model_types
from multikv_models.own.narrow import narrow
from multikv_models.products import exact_products

_BLOCKS = (4, 6, 12, 3)
_SEEDS = 4
_MOST_NUMBERS, _MOST_TENSORS = 50_000_000, 20_000
_TOKENS = tuple((37 * position + 11) % VOCABULARY for position in range(40))
_CHUNKS, _DECODES = (1, 3, 19, 20, 40), (19, 20, 21, 22)


class OwnModel:
    """Raises `Unsupported` unless a faultless store would give logits within `tolerance`.

    `stepwise` says that transformers continues this model rightly only one token at a time.
    """

    def __init__(self, fields: Mapping[str, Any], tolerance: float) -> None:
        with quietly(), offline(), exact_products(), failing_as("transformers fails to run it"):
            config = _narrowed(text_config(fields))
            for seed in range(_SEEDS):
                error = self._seeded(config, seed)
                if not tolerance / 3 < error < 30 * tolerance:  # between them it may be rounding
                    break
            self.stepwise = not error <= tolerance
            if self.stepwise:
                self._check_decoding(tolerance)
        topology = self.anatomy.topology(f"{config.model_type}-miniature", _BLOCKS)
        caches = tuple(awkward(cache, cache.block_tokens) for cache in topology.caches)
        self.topology = replace(topology, caches=caches)

    def logits(
        self, chunks: Sequence[Chunk], step: Step, index: Index, store: Store, device: str
    ) -> list[Tensor]:
        """Each chunk's logits, in a step that the store has begun."""
        transfer = Transfer(self.anatomy, index, store, device)
        groups = {entry.group.value for entry in index.entries if entry.payload == "recurrent"}
        saved = {n for group in groups for n, slot in enumerate(step.slots[group].tolist()) if slot}
        logits, added, first = [], [], 0
        after: dict[int, Contents] = {}
        for chunk, start, kept in zip(chunks, step.starts, transfer.load(step), strict=True):
            tokens, own = chunk.tokens, []
            # transformers shows a state only after a pass, so each state with a slot ends one.
            ends = [
                end
                for end in range(1, len(tokens) + 1)
                if end == len(tokens) or first + end - 1 in saved or (self.stepwise and start)
            ]
            if self.stepwise:
                ends = list(range(ends[0], len(tokens) + 1))
            for begin, end in pairwise([0, *ends]):
                some, new, kept = self.anatomy.advance(kept, start + begin, tokens[begin:end])
                own.append(some)
                added.append(new)
                after[first + end - 1] = new
            logits.append(torch.cat(own))
            first += len(tokens)
        transfer.save_rows(added)
        transfer.save_states(first, after)
        return logits

    def without_store(self, tokens: Sequence[int], start: int) -> Tensor:
        """The logits from `start` on, of a request that was cached up to there by no backend."""
        rest = range(start + 1, len(tokens) + 1) if self.stepwise else [len(tokens)]
        return self.anatomy.carried(tokens, [start, *rest] if start else rest)[start:]

    def _seeded(self, config: Any, seed: int) -> float:
        """Builds the model. Returns how far a chunked prefill is from its uncached logits."""
        self.model = _build(config, seed)
        self.anatomy = Anatomy(self.model, chunks=True)
        _scale_logits(self.model, self.anatomy.run(_TOKENS, None))
        self.uncached = lru_cache(maxsize=16)(partial(self.anatomy.run, held=None))
        return self._error(self.anatomy.carried(_TOKENS, _CHUNKS))

    def _error(self, logits: Tensor) -> float:
        return float((logits - self.uncached(_TOKENS)[: len(logits)]).abs().max())

    def _check_decoding(self, tolerance: float) -> None:
        if self._error(self.anatomy.carried(_TOKENS, _DECODES)) <= tolerance:
            return
        held = DynamicCache(config=self.model.config)
        steps = [self.anatomy.run(_TOKENS[a:b], held, a) for a, b in pairwise([0, *_DECODES])]
        error = self._error(torch.cat(steps))
        if error <= tolerance:
            raise Unsupported("it keeps part of a request's state outside its cache")
        raise Unsupported(
            f"with transformers' own cache its logits are {error:.2g} from its uncached ones, "
            "so it cannot judge a backend"
        )


@lru_cache(maxsize=1)
def load_own_model(config: str, tolerance: float) -> OwnModel:
    """The model of a text from `read_model`. Raises `BadInput`, which names the family."""
    fields = json.loads(config)
    try:
        return OwnModel(fields, tolerance)
    except Unsupported as refusal:
        family = model_types(fields)[0][:60]
        cause = f"{family!r} cannot be checked: {refusal}{version_advice()}"
        raise BadInput(cause, "model_type") from None


def miniature_anatomy(config: Any) -> Anatomy:
    return Anatomy(_build(_narrowed(config), 0), chunks=True)


def text_config(fields: Mapping[str, Any]) -> Any:
    """transformers' config of the language model."""
    inner, *outer = model_types(fields)
    nested = fields.get("text_config") or {}
    if inner in CONFIG_MAPPING:
        family, given = inner, nested if "model_type" in nested else fields
    elif outer and outer[0] in CONFIG_MAPPING:
        family, given = outer[0], fields
    else:
        raise Unsupported("transformers does not have it, and a model's own code is never run")
    with failing_as("transformers refuses the config"):
        whole = CONFIG_MAPPING[family].from_dict(deepcopy(_with_floats(given)))
        text = whole if whole.is_encoder_decoder else whole.get_text_config(decoder=True)
        if text is not whole and "num_hidden_layers" in given and "text_config" not in given:
            flat = _with_floats(given) | {"model_type": text.model_type}
            text = type(text).from_dict(flat)  # the whole would ignore these, for its defaults
        _model_class(text)
    return text


def _narrowed(text: Any) -> Any:
    with failing_as("transformers refuses its miniature's config"):
        return type(text).from_dict(narrow(text.to_dict()))


def _with_floats(fields: Mapping[str, Any]) -> Any:
    """transformers saves an infinity as an object."""
    return json.loads(json.dumps(fields), object_hook=_float)


def _float(fields: dict[str, Any]) -> Any:
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _model_class(config: Any) -> Any:
    """The causal model, or for the text of a multimodal family its decoder with no head."""
    if config.model_type in CAUSAL:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    classes = vars(import_module(name)) if find_spec(name) else {}
    for ending in ("ForCausalLM", "TextModel"):
        for title, found in classes.items():
            if title.endswith(ending) and getattr(found, "config_class", None) is type(config):
                return found
    raise Unsupported("transformers has no causal language model for its text alone")


def on_meta(config: Any, most_numbers: float = _MOST_NUMBERS) -> Model:
    with torch.device("meta"), _size_limit(most_numbers):
        return _instance(config)


def _instance(config: Any) -> Model:
    model = _model_class(config)._from_config(
        deepcopy(config),
        attn_implementation="eager",
        experts_implementation="eager",
        dtype=torch.float32,
    )
    return model.eval()


def _build(config: Any, seed: int) -> Model:
    with failing_as("transformers fails to build its miniature"), torch.random.fork_rng([]):
        on_meta(config)
        torch.default_generator.manual_seed(seed)
        model = _instance(config)
        seed_weights(model, seed, getattr(config, "num_hidden_layers", 1))
        _soften_attention(model)
    return model


def _soften_attention(model: Model) -> None:
    """Unscaled scores would make each layer amplify rounding errors."""
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "head_dim"):
            for parameter in getattr(module, "q_norm", torch.nn.Identity()).parameters():
                parameter *= module.head_dim**-0.5


def _scale_logits(model: Model, logits: Tensor) -> None:
    """Some families scale their logits, and the tolerance must mean the same for all."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        head.weight /= logits.std()


@contextmanager
def _size_limit(most_numbers: float) -> Iterator[None]:
    """Stops the building of a model that has a size which `narrow` does not know."""
    sizes: list[tuple[int, str]] = []
    total = 0

    def count(module: torch.nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal total
        if tensor is not None:
            total += tensor.numel()
            sizes.append((tensor.numel(), f"{type(module).__name__}.{name} {list(tensor.shape)}"))
        if total > most_numbers or len(sizes) > _MOST_TENSORS:
            raise Unsupported(f"its miniature stays too large, with tensors like {max(sizes)[1]}")

    with (
        modules.register_module_parameter_registration_hook(count),
        modules.register_module_buffer_registration_hook(count),
    ):
        yield


@contextmanager
def offline() -> Iterator[None]:
    """Some config classes and layers would fetch a default or a kernel from the hub."""
    constants: Any = vars(hub)["constants"]
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
