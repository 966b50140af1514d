"""Identify a checkpoint's quantization."""

from typing import Any

import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from phi_core.errors import InputError


def get_quantization_config(config: Any, name: str) -> dict[str, Any] | None:
    """Return the `quantization_config` in the configuration of the model `name`, or None.

    Raises InputError for an unknown method, whose weights transformers would load unscaled.
    """
    quantization: dict[str, Any] | None = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not quantization:
        return None
    if not (
        get_quantization_method(quantization)
        and AutoHfQuantizer.supports_quant_method(quantization)
    ):
        raise InputError(
            f"{name} is quantized with quant_method={quantization.get('quant_method')!r}, which "
            f"transformers {transformers.__version__} does not support."
        )
    return quantization


def get_quantization_method(quantization: dict[str, Any]) -> str | None:
    """Return the method in a `quantization_config`. Old bitsandbytes checkpoints omit its name."""
    is_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else quantization.get("quant_method")


def describe_quantization(quantization: dict[str, Any]) -> str:
    """Return the method, bit width and format, such as "bitsandbytes 4-bit nf4" or "gptq 4-bit"."""
    bit_width, weight_format = quantization.get("bits"), quantization.get("format")
    if quantization.get("load_in_4bit"):
        bit_width, weight_format = 4, quantization.get("bnb_4bit_quant_type", "fp4")
    elif quantization.get("load_in_8bit"):
        bit_width = 8
    parts = (get_quantization_method(quantization), bit_width and f"{bit_width}-bit", weight_format)
    return " ".join(dict.fromkeys(str(part) for part in parts if part))
