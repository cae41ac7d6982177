"""What unmodified transformers computes for a checkpoint, with no cache."""

from collections.abc import Callable, Sequence
from functools import cache
from logging import ERROR
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, logging

from multikv_models.checkpoints import Checkpoint
from multikv_models.forward.config import family_config, require_newest
from multikv_models.forward.weights import seed_weights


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
        with _Margins(len(tokens)) as margins:
            return self(tokens), margins.least


class _Margins(TorchFunctionMode):
    """Watches each top-k, and changes none."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.least = torch.full((tokens,), torch.inf)

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, Tensor.topk):
            scores, k = args[0], result.values.shape[-1]
            if 0 < k < scores.shape[-1]:
                scores = scores.reshape(len(self.least), scores.shape[-1])
                last, following = scores.topk(k + 1).values[:, -2:].T
                largest = scores.nan_to_num(neginf=0).abs().amax(-1)
                margins = ((last - following) / largest).nan_to_num(0, posinf=torch.inf)
                margins[following == -torch.inf] = torch.inf
                self.least = self.least.minimum(margins)
        return result


@cache
def load_oracle(checkpoint: Checkpoint) -> Oracle:
    """The checkpoint's model, built once."""
    return Oracle(checkpoint)
