"""Select and describe the device that a model runs on."""

import platform

import torch

from phi_core.errors import InputError


def choose_device(name: str | None) -> torch.device:
    """Return the device `name`. None, "auto" and "spread" give cuda:0 if available, else the CPU.

    Raises:
        InputError: `name` is not a device name, or that GPU does not exist.
    """
    if name in (None, "auto", "spread"):
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(
            f"Invalid device {name!r}; expected auto, cpu, cuda:N or spread."
        ) from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no {name}: PyTorch sees {torch.cuda.device_count()} GPUs.")
    return device


def describe_device(device: torch.device) -> str:
    """Return the GPU's name, or the CPU's architecture and PyTorch's thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    unit = "thread" if thread_count == 1 else "threads"
    return f"{device.type} ({platform.machine()}, {thread_count} {unit})"


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions: Ampere or later, or AVX-512 BF16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
