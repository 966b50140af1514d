"""Assign a model's modules to GPUs for `--device spread`."""

from typing import Any

from transformers.integrations.accelerate import (
    compute_module_sizes,
    get_balanced_memory,
    get_max_memory,
    infer_auto_device_map,
)
from transformers.quantizers.auto import AutoHfQuantizer

from phi_core.errors import InputError
from phi_core.models.quantization import get_quantization_config

Device = int | str
"""A GPU's index, or "cpu"."""


def _format_size(byte_count: float) -> str:
    unit, scale = ("GiB", 2**30) if byte_count >= 2**30 else ("MiB", 2**20)
    return f"{byte_count / scale:.2f} {unit}"


def measure_free_memory() -> dict[Device, int]:
    """Return the free bytes of each GPU, or of the host if there is no GPU."""
    free_bytes = get_max_memory()
    gpu_bytes: dict[Device, int] = {
        device: size for device, size in free_bytes.items() if isinstance(device, int)
    }
    return gpu_bytes or {"cpu": int(free_bytes["cpu"])}


def build_device_map(
    meta_model: Any, name: str, free_bytes: dict[Device, int]
) -> dict[str, Device]:
    """Return a balanced map from module names to the devices in `free_bytes`.

    Args:
        meta_model: The model on the meta device. Quantized layers are replaced in place.
        name: The model's name, for error messages.
        free_bytes: The free memory of each device that may hold weights.

    Raises:
        InputError: Some module would be offloaded, which leaves its weights on the meta device.
    """
    quantizer = None
    if quantization := get_quantization_config(meta_model.config, name):
        quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
        quantizer.preprocess_model(meta_model, dtype=meta_model.dtype, device_map="auto")
    options = {"no_split_module_classes": meta_model._no_split_modules, "hf_quantizer": quantizer}
    balanced_bytes = get_balanced_memory(meta_model, {**free_bytes}, **options)
    device_map: dict[str, Device] = dict(
        infer_auto_device_map(meta_model, balanced_bytes, **options)
    )
    if not set(device_map.values()) <= free_bytes.keys():
        model_bytes = compute_module_sizes(meta_model, quantizer)[0][""]
        device_sizes = ", ".join(
            f"{_format_size(size)} on {'cpu' if device == 'cpu' else f'cuda:{device}'}"
            for device, size in free_bytes.items()
        )
        raise InputError(
            f"{name} does not fit the devices of `--device spread`: its weights take "
            f"{_format_size(model_bytes)} in {meta_model.dtype}, each block must fit on one "
            f"device, and the free memory is {device_sizes}. Use more or larger GPUs, "
            "`precision: bf16`, or a quantized checkpoint."
        )
    return device_map
