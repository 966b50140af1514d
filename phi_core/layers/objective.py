"""The objective that every PHi layer minimises."""

from typing import TypeVar

from torch import Tensor

Value = TypeVar("Value", float, Tensor)


def compute_objective(loss: Value, kl: Value, kl_weight: float, width: int) -> Value:
    """`loss` + `kl_weight` * `kl` / `width`, for a next-token loss and a KL in nats."""
    return loss + kl_weight / width * kl
