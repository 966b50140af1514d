"""Per-window metrics. Each field has one entry for each window, and losses and PHi are in nats.

A record holds tensors for one micro-batch on the device, and arrays once it has been collected.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
import torch

from phi_core.intervals import Array

Values = Any
"""A tensor or an array, whose first axis is the window."""


@dataclass(frozen=True)
class WindowMetrics:
    """The base class of the records below."""


@dataclass(frozen=True)
class BaselineMetrics(WindowMetrics):
    mean_loss: Values
    target_count: Values


@dataclass(frozen=True)
class PhiMetrics(WindowMetrics):
    phi_sum: Values
    token_count: Values


@dataclass(frozen=True)
class HeldoutMetrics(PhiMetrics):
    token_phi: Values
    """[windows, window length], padded."""
    loss_delta_sum: Values
    output_kl_sum: Values
    target_count: Values
    outlier_count: Values


@dataclass(frozen=True)
class ObjectiveMetrics(WindowMetrics):
    mean_loss: Values
    mean_phi: Values


@dataclass(frozen=True)
class InterventionMetrics(ObjectiveMetrics):
    swapped_loss: Values
    """With another window's latents."""
    constant_loss: Values
    """With every hidden state replaced by the mean."""
    leak: Values
    """The largest change of a logit, with another window's tokens and the same latents."""
    other_history_phi: Values
    """With another window's latents as the prior's input."""
    active_dims: Values
    """The same for every window."""


Metrics = TypeVar("Metrics", bound=WindowMetrics)


def _list_field_values(parts: Sequence[Metrics]) -> list[list[Values]]:
    return [[getattr(part, field.name) for part in parts] for field in fields(parts[0])]


def collect_metrics(parts: Sequence[Metrics], order: Array) -> Metrics:
    """Concatenate records of tensors into one of float64 arrays, with the windows in `order`."""
    columns = (torch.cat(values).cpu().double().numpy() for values in _list_field_values(parts))
    return type(parts[0])(*(column[order] for column in columns))


def concatenate_metrics(parts: Sequence[Metrics]) -> Metrics:
    """Concatenate records of arrays."""
    return type(parts[0])(*map(np.concatenate, _list_field_values(parts)))
