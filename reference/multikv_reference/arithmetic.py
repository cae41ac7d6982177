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
    channels = pooling.bias.shape[1]
    values, gates = [], []
    for number, row in enumerate(rows):
        used = slice(None)
        if pooling.overlap:
            in_run_before = number < len(rows) - pooling.ratio
            used = slice(channels // 2) if in_run_before else slice(channels // 2, None)
        values.append(row[:channels][used])
        gates.append((row[channels : 2 * channels] + pooling.bias[number % pooling.ratio])[used])
    return (torch.stack(values) * torch.stack(gates).softmax(dim=0)).sum(dim=0)


def row_score(key: Tensor, query: Tensor, weights: Tensor) -> float:
    """query [heads, n], weights [heads]. Only the first n numbers of `key` count."""
    return float(weights @ (query @ key[: query.shape[1]]).relu())


def best_rows(keys: dict[int, Tensor], query: Tensor, weights: Tensor, k: int) -> list[int]:
    """The k rows with the highest scores, ascending. The lower row wins a tie.

    >>> keys = {row: torch.tensor([key]) for row, key in enumerate([1.0, 1.0, 2.0])}
    >>> best_rows(keys, torch.ones(1, 1), torch.ones(1), k=2)
    [0, 2]
    """
    ranked = sorted(keys, key=lambda row: (-row_score(keys[row], query, weights), row))
    return sorted(ranked[:k])


def attention(query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """query [query heads, key_dim], already scaled; keys and values [rows, heads, dim]."""
    results = []
    for query_head in range(len(query)):
        head = query_head // (len(query) // keys.shape[1])
        logits = keys[:, head] @ query[query_head]
        if sinks is not None:
            logits = torch.cat([logits, sinks[query_head, None]])
        results.append(logits.softmax(dim=0)[: len(keys)] @ values[:, head])
    return torch.stack(results)


def delta_rule(
    state: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """One head's state [key_dim, value_dim] decays, then moves what it recalls towards `value`."""
    state = state * log_decay.exp()[:, None]
    return state + torch.outer(key, beta * (value - key @ state))
