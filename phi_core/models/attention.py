"""Causal attention for a CPU, where PyTorch's fused kernel is slow in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

QUERY_CHUNK_SIZE = 128
"""The number of queries in one product. Keys after a chunk's last query are skipped."""


def compute_causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """Compute `scaled_dot_product_attention` with `is_causal` and `enable_gqa`.

    Tensors are [batch, heads, time, features]. Query heads that share a key head are stacked along
    the time axis, so that keys and values are not copied.
    """
    queries_per_key = query.shape[1] // key.shape[1]
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    outputs, end = [], 0
    for chunk in query.split(QUERY_CHUNK_SIZE, 2):
        start, end = end, end + chunk.shape[2]
        keys, values = key[:, :, :end].flatten(0, 1), value[:, :, :end].flatten(0, 1)
        causal_bias = chunk.new_full((end - start, end), -torch.inf).triu(start + 1)
        stacked_queries = chunk.reshape(len(keys), -1, chunk.shape[-1])
        scores = torch.baddbmm(causal_bias.repeat(queries_per_key, 1), stacked_queries, keys.mT)
        outputs.append((scores.softmax(-1) @ values).view(*chunk.shape[:-1], -1).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


class CpuAttention(TorchFunctionMode):
    """In this context, causal attention without `attn_mask` uses `compute_causal_attention`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_attention = func is F.scaled_dot_product_attention and len(args) == 3
        if is_attention and kwargs.get("is_causal") and kwargs.get("attn_mask") is None:
            query, key, value = args
            return compute_causal_attention(query, key, value, kwargs.get("scale"))
        return func(*args, **kwargs)
