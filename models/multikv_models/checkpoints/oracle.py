"""What unmodified transformers computes for a checkpoint, with no cache."""

from collections.abc import Sequence
from functools import cache
from logging import ERROR
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoModel, logging

from multikv_models.checkpoints import Checkpoint
from multikv_models.forward.config import family_config, require_newest
from multikv_models.forward.weights import seed_weights
from multikv_models.products import exact_products

_TOPK = torch.topk


class Oracle(nn.Module):
    """`model` is the family's text model in transformers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = family_config(checkpoint.config)
        self.model = AutoModel.from_config(  # type: ignore[no-untyped-call]
            config, attn_implementation="eager", experts_implementation="eager"
        )
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        seed_weights(self, checkpoint.seed, config.num_hidden_layers)
        self.eval()

    @exact_products()
    def forward(self, tokens: Sequence[int]) -> Tensor:
        """The logits of every position: [tokens, vocabulary]."""
        verbosity = logging.get_verbosity()
        logging.set_verbosity(ERROR)  # it would advise faster kernels
        try:
            hidden = self.model(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state
        finally:
            logging.set_verbosity(verbosity)
        logits: Tensor = self.lm_head(hidden[0])
        return logits

    def with_margins(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The logits, and by how much each position's top-k rows beat the next row: [tokens].

        A margin is a share of the position's largest score, and infinite where no row is left out.
        Where it is as small as an engine's rounding, the engine may rightly select other rows.
        """
        if (family := self.model.config.model_type) in ("glm5_next_text", "qwen4_exp_text"):
            require_newest(f"a checkpoint of {family}")  # an older one takes its top-k otherwise
        least = torch.full((len(tokens),), torch.inf)

        def watched(scores: Tensor, *arguments: Any, **options: Any) -> Any:
            best = _TOPK(scores, *arguments, **options)
            if 0 < (k := best.values.shape[-1]) < scores.shape[-1]:
                least.copy_(least.minimum(_margins(scores.reshape(len(tokens), -1), k)))
            return best

        with patch.object(torch, "topk", watched), patch.object(Tensor, "topk", watched):
            return self(tokens), least


def _margins(scores: Tensor, k: int) -> Tensor:
    last, following = _TOPK(scores, k + 1).values[:, -2:].T
    largest = scores.nan_to_num(neginf=0).abs().amax(-1)
    margins: Tensor = ((last - following) / largest).nan_to_num(0, posinf=torch.inf)
    return margins.masked_fill(following == -torch.inf, torch.inf)


@cache
def load_oracle(checkpoint: Checkpoint) -> Oracle:
    """The checkpoint's model, built once."""
    return Oracle(checkpoint)
