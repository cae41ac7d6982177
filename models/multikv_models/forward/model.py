"""A miniature with its weights: run over a store, or by transformers with no cache at all."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from logging import ERROR

import torch
from torch import Tensor, nn
from transformers import AutoModel, logging

from multikv_contract import Chunk, Index, Step, Store
from multikv_models.forward.caches import Caches, GraphRuns, StepRuns
from multikv_models.forward.config import family_config
from multikv_models.forward.weights import seed_weights
from multikv_models.miniatures import VOCABULARY, Miniature

# A family's module imports that family from transformers, so it is imported only when needed.
_FAMILIES = {
    "glm5_next_text": "glm5_next",
    "qwen4_exp_text": "qwen4_exp",
    "deepseek_v4": "deepseek_v4",
    "gemma4_text": "gemma4",
}


class MiniatureModel(nn.Module):
    """`model` is the family's text model in transformers, unmodified."""

    def __init__(self, miniature: Miniature) -> None:
        super().__init__()
        config = family_config(miniature.config)
        self.model = AutoModel.from_config(  # type: ignore[no-untyped-call]
            config, attn_implementation="eager", experts_implementation="eager"
        )
        self.lm_head = nn.Linear(config.hidden_size, VOCABULARY, bias=False)
        self._layers = import_module(f"{__package__}.{_FAMILIES[config.model_type]}").layers
        self._names = {cache.name for cache in miniature.topology.caches}
        seed_weights(self, miniature.seed, config.num_hidden_layers)
        self.eval()

    def forward(self, chunks: Sequence[Chunk], step: Step, index: Index, store: Store) -> Tensor:
        """The logits of a step that the store has begun: [tokens, vocabulary]."""
        return self.outputs(chunks, step, index, store)[-1]

    def outputs(
        self, chunks: Sequence[Chunk], step: Step, index: Index, store: Store
    ) -> list[Tensor]:
        """Each layer's output [tokens, streams * width], and last the logits."""
        device = self.lm_head.weight.device
        tokens = torch.tensor([token for chunk in chunks for token in chunk.tokens], device=device)
        caches = Caches(tokens, StepRuns(step, device), index, store, self._names)
        *outputs, hidden = self._layers(self.model, caches)
        return [*(output.flatten(1) for output in outputs), self.lm_head(hidden)]

    def decode(
        self, tokens: Tensor, positions: Tensor, longest: int, index: Index, store: Store
    ) -> Tensor:
        """The logits inside a `DecodeGraph`. tokens, positions [requests, tokens of each]."""
        caches = Caches(tokens.flatten(), GraphRuns(positions, longest), index, store, self._names)
        self.model.set_experts_implementation("batched_mm")  # eager ones wait for the router
        try:
            *_, hidden = self._layers(self.model, caches)
        finally:
            self.model.set_experts_implementation("eager")
        logits: Tensor = self.lm_head(hidden)
        return logits

    def uncached_outputs(self, tokens: Sequence[int]) -> list[Tensor]:
        """`outputs`, as transformers computes it for one whole sequence."""
        outputs: list[Tensor] = []

        def record(_layer: nn.Module, _inputs: object, output: Tensor | tuple[Tensor]) -> None:
            outputs.append((output[0] if isinstance(output, tuple) else output)[0].flatten(1))

        hooks = [layer.register_forward_hook(record) for layer in self.model.layers]
        verbosity = logging.get_verbosity()
        logging.set_verbosity(ERROR)  # it would advise faster kernels
        try:
            ids = torch.tensor([tokens], device=self.lm_head.weight.device)
            hidden = self.model(input_ids=ids, use_cache=False).last_hidden_state[0]
        finally:
            logging.set_verbosity(verbosity)
            for hook in hooks:
                hook.remove()
        return [*outputs, self.lm_head(hidden)]


@cache
def load_model(miniature: Miniature, device: str = "cpu") -> MiniatureModel:
    """The miniature's model, built once for each device."""
    with torch.inference_mode(False):  # whatever the mode of the first caller
        return MiniatureModel(miniature).to(device)
