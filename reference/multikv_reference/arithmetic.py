"""What the store's operations compute for one token, once its rows have been read."""

import torch
from torch import Tensor

from multikv_contract import Pooling


def pooled_row(rows: Tensor, pooling: Pooling) -> Tensor:
    """`rows` is one run, or with overlap the run before it as well: [ratio or 2 ratio, width].

    >>> pooled_row(torch.tensor([[1.0], [3.0]]), Pooling(ratio=2))
    tensor([2.])
    """
    if pooling.bias is None:
        return rows.mean(dim=0)
    channels, before = pooling.bias.shape[1], len(rows) - pooling.ratio
    values = rows[:, :channels]
    gates = rows[:, channels : 2 * channels] + pooling.bias.repeat(len(rows) // pooling.ratio, 1)
    if pooling.overlap:
        half = channels // 2
        values = torch.cat([values[:before, :half], values[before:, half:]])
        gates = torch.cat([gates[:before, :half], gates[before:, half:]])
    return (values * gates.softmax(dim=0)).sum(dim=0)


def row_scores(keys: Tensor, query: Tensor, weights: Tensor) -> list[float]:
    """keys [rows, width], query [heads, n], weights [heads]. Only a key's first n numbers count."""
    # A matrix product might round two equal keys differently, and so break their tie.
    products = (keys[:, None, : query.shape[1]] * query).sum(dim=2)  # [rows, heads]
    return (weights * products.relu()).sum(dim=1).tolist()


def best_rows(scores: dict[int, float], k: int) -> list[int]:
    """The k rows with the highest scores, ascending. The lower row wins a tie.

    >>> best_rows({0: 1.0, 1: 1.0, 2: 2.0}, k=2)
    [0, 2]
    """
    ranked = sorted(scores, key=lambda row: (-scores[row], row))
    return sorted(ranked[:k])


def attention(query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """query [query heads, key_dim], already scaled; keys and values [rows, heads, dim]."""
    rows, heads, key_dim = keys.shape
    logits = query.reshape(heads, -1, key_dim) @ keys.permute(1, 2, 0)  # [heads, its queries, rows]
    if sinks is not None:
        logits = torch.cat([logits, sinks.reshape(heads, -1, 1)], dim=2)
    weights = logits.softmax(dim=2)[..., :rows]
    return (weights @ values.transpose(0, 1)).flatten(0, 1)


def delta_rule(
    state: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """Each head's state decays, then moves what it recalls towards `value`."""
    state = state * log_decay.exp()[..., None]
    change = beta[..., None] * (value - recall(state, key))
    return state + key[..., :, None] * change[..., None, :]


def recall(state: Tensor, key: Tensor) -> Tensor:
    """state [..., key_dim, value_dim] and key [..., key_dim] give [..., value_dim]."""
    return (key[..., None] * state).sum(dim=-2)
