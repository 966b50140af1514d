"""A text's percentile among the held-out windows, compared at the same positions.

PHi is highest at early positions, where the prior has little context. Compared with the means of
whole windows, every short text would have a high percentile.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from phi_core.instruments.spans import WindowSpan
from phi_core.intervals import Array


def build_heldout_table(phi_by_window: Sequence[Array], window_size: int) -> Array:
    """Stack each held-out window's per-token PHi into a table [windows, window_size].

    A shorter window is padded by repeating its second half.
    """
    rows = []
    for phi in phi_by_window:
        second_half = phi[len(phi) // 2 :]
        rows.append(np.append(phi, np.resize(second_half, window_size - len(phi))))
    return np.array(rows).reshape(-1, window_size)


def compute_percentile(
    mean_phi: float, spans: Iterable[WindowSpan], heldout_table: Array
) -> float | None:
    """Return the percentage of held-out windows with a lower mean PHi at the text's positions.

    Args:
        mean_phi: The text's mean PHi, in nats per token.
        spans: The windows in which the text was scored.
        heldout_table: The result of `build_heldout_table`.

    Returns:
        A value in [0, 100], or None if the table is empty or `mean_phi` is not finite.
    """
    if not (len(heldout_table) and math.isfinite(mean_phi)):
        return None
    position_counts = np.zeros(heldout_table.shape[1])
    for span in spans:
        position_counts[span.scored_positions] += 1
    # `@` would start BLAS threads, which compete with PyTorch's.
    heldout_totals = np.einsum("wp,p->w", heldout_table, position_counts)
    return 100 * float((heldout_totals < mean_phi * position_counts.sum()).mean())
