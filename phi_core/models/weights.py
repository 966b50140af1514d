"""Load a checkpoint's weights into memory that later writes to its files cannot change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import transformers
from safetensors import safe_open

from phi_core.errors import InputError
from phi_core.models.files import ModelFiles
from phi_core.models.placement import build_device_map, measure_free_memory
from phi_core.models.quantization import get_quantization_config, get_quantization_method
from phi_core.models.shape import (
    build_model,
    select_attention_implementation,
    translate_load_errors,
)


@contextmanager
def open_checkpoint(files: ModelFiles) -> Iterator[dict[str, Any]]:
    """Yield a state dict of the hashed weight files, whose values are read when indexed.

    The files are not memory-mapped: a mapped tensor changes when its file is overwritten, and
    reading it raises SIGBUS when its file is truncated.
    """
    with ExitStack() as stack:
        state_dict: dict[str, Any] = {}
        for path in files.weight_paths:
            shard = stack.enter_context(safe_open(path, framework="pt", backend="pread"))
            keys = shard.keys()
            state_dict |= {key: shard.get_slice(key) for key in keys}
        yield state_dict


def _read_generation_config(files: ModelFiles) -> Any:
    """Return the model's generation settings, or None for those implied by its config.json."""
    with suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(files.directory)
    return None


def _check_loading_info(loading_info: dict[str, Any], name: str) -> None:
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"{name} is not a complete causal language model: it lacks "
            f"{len(missing_keys)} weights, such as {missing_keys[0]}."
        )
    if mismatched_keys := sorted(loading_info["mismatched_keys"]):
        weight_name, stored_shape, expected_shape = mismatched_keys[0]
        raise InputError(
            f"The weights of {name} do not match its config.json: {weight_name} has the shape "
            f"{tuple(stored_shape)}; expected {tuple(expected_shape)}."
        )


def _cast_unquantized_weights(model: Any) -> None:
    """Apply the requested dtype, where a quantizer has left weights in their stored dtype."""
    dtype = model.config.dtype
    if model.get_input_embeddings().weight.dtype == dtype:
        return
    for name, weight in model.named_parameters():
        is_quantized = type(weight) is not torch.nn.Parameter or weight.element_size() == 1
        if name.endswith(".weight") and weight.is_floating_point() and not is_quantized:
            weight.data = weight.data.to(dtype)


def read_weights(
    files: ModelFiles, dtype: torch.dtype, device: torch.device, *, spread: bool = False
) -> Any:
    """Load a transformers model, copying each tensor to its device as it is read.

    Args:
        files: The model's files. For an adapter, pass those of its base.
        dtype: The dtype of the parameters that are not quantized.
        device: The device that holds the weights, unless `spread` is set.
        spread: Whether to divide the blocks among all GPUs.

    Raises:
        InputError: The checkpoint is invalid or incomplete, or does not fit under `spread`.
    """
    with torch.device("meta"):
        meta_model = build_model(files, dtype)
    config = meta_model.config
    quantization = get_quantization_config(config, files.name)
    with translate_load_errors(files.name), open_checkpoint(files) as state_dict:
        device_map = (
            build_device_map(meta_model, files.name, measure_free_memory()) if spread else device
        )
        # torchao reads its tensors' layout from the file headers, so it needs the directory.
        needs_directory = quantization and get_quantization_method(quantization) == "torchao"
        model, loading_info = type(meta_model).from_pretrained(
            files.directory if needs_directory else None,
            state_dict=None if needs_directory else state_dict,
            disable_mmap=True,
            config=config,
            generation_config=_read_generation_config(files),
            dtype=dtype,
            device_map=device_map,
            attn_implementation=select_attention_implementation(config),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Otherwise they are named only in the library's log.
        )
    _check_loading_info(loading_info, files.name)
    if quantization:
        _cast_unquantized_weights(model)
    return model
