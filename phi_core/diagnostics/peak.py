"""Measure a device's peak rate of matrix multiplication."""

import time

import torch

MATRIX_SIZES = {"cuda": 8192, "cpu": 1536}
REPEAT_COUNT = 8


def synchronize(device: torch.device) -> None:
    """Wait until `device` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure_matrix_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of the fastest of several large products of random matrices."""
    size = MATRIX_SIZES.get(device.type, MATRIX_SIZES["cpu"])
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    durations = []
    for _ in range(REPEAT_COUNT):
        synchronize(device)
        start_time = time.perf_counter()
        torch.nn.functional.linear(left, right)
        synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)
