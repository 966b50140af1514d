"""A transformers causal language model as a `SequenceModel`."""

from contextlib import nullcontext
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from phi_core.errors import InputError
from phi_core.models.attention import CpuAttention
from phi_core.models.files import ModelFiles
from phi_core.models.hooked_model import HookedModel


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _find_blocks(model: Any) -> nn.ModuleList:
    """Return the text decoder's largest `ModuleList`. A multimodal model has other lists too."""
    for root in (model.get_decoder(), model):
        module_lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        if module_lists:
            return max(module_lists, key=_count_parameters)
    raise InputError(f"{type(model).__name__} has no nn.ModuleList of blocks.")


class Pretrained:
    """Adapts a transformers `model`, which it freezes in place, to `SequenceModel`.

    Raises:
        InputError: `model` has no list of blocks, or no language-model head.
    """

    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.blocks = _find_blocks(model)
        self.head: nn.Module = model.get_output_embeddings()
        if self.head is None:
            raise InputError(
                f"{type(model).__name__} has no output embeddings (language-model head)."
            )
        for name, module in list(model.named_modules()):
            # The same function as one fused kernel, in place of eight that each round to bf16.
            if isinstance(module, NewGELUActivation | FastGELUActivation):
                model.set_submodule(name, nn.GELU(approximate="tanh"))

    @property
    def context_limit(self) -> int | None:
        """The maximum sequence length in tokens, or None if the configuration sets none."""
        config = self.model.config.get_text_config()
        attribute_names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        limits = [getattr(config, name, None) for name in attribute_names]
        return min((limit for limit in limits if limit and limit > 0), default=None)

    def __call__(self, ids: Tensor, /) -> Tensor:
        with CpuAttention() if ids.is_cpu else nullcontext():
            logits: Tensor = self.model(input_ids=ids, use_cache=False).logits
        return logits


def get_transformers_model(hooked_model: HookedModel) -> Any:
    """Return the underlying transformers model. Raises InputError for a wrapped module."""
    if not isinstance(hooked_model.model, Pretrained):
        raise InputError(
            "Probing and generation require a transformers model; got a wrapped "
            f"{type(hooked_model.model).__name__}."
        )
    return hooked_model.model.model


def read_config(files: ModelFiles) -> Any:
    """Return the configuration of the model, or of an adapter's base.

    Raises:
        InputError: It is invalid, requires remote code, or is not a causal language model's.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(
            (files.base or files).directory, trust_remote_code=False
        )
    except (ValueError, OSError) as error:
        raise InputError(
            f"transformers {transformers.__version__} cannot read {files.name}, and a model's "
            f"remote code is never run: {str(error).splitlines()[0]}"
        ) from error
    except StrictDataclassError as error:
        raise InputError(
            f"The config.json of {files.name} is invalid: {error.__cause__}"
        ) from error
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{files.name} ({config.model_type}) is not a causal language model.")
    return config


def read_tokenizer(files: ModelFiles) -> Any:
    """Return the model's tokenizer. An adapter without one uses that of its base.

    Raises:
        InputError: The tokenizer is missing or invalid.
    """
    has_tokenizer = any(files.directory.glob("tokenizer*"))
    directory = files.directory if has_tokenizer or files.base is None else files.base.directory
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except (ValueError, OSError, TypeError, KeyError) as error:
        raise InputError(f"The tokenizer of {files.name} cannot be read: {error!r}") from error
    # Without tokenizer files, transformers can return a tokenizer with an empty vocabulary.
    if not tokenizer("one, two", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{files.name} has no tokenizer. Save one in the model's directory.")
    return tokenizer
