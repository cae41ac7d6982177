"""The miniatures' forward pass. The token mixers are ours; the rest is transformers'."""

from multikv_models.forward.model import load_model

__all__ = ["load_model"]
