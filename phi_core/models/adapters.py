"""Apply a PEFT adapter to its base model, and check that the result gives the adapter's logits."""

from collections import Counter
from textwrap import shorten
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from phi_core.errors import InputError
from phi_core.models.files import ModelFiles

MAX_FP32_ERROR = 2e-3
"""Mean absolute difference of log-probabilities, in nats, that fp32 rounding may cause."""
MAX_ROUNDING_RATIO = 3
"""In bf16, the limit of the merged model's error as a multiple of the unmerged adapter's."""


def attach_adapter(model: Any, files: ModelFiles) -> Any:
    """Return a `PeftModel` that runs the adapter in `files`, unmerged, on `model`.

    Raises InputError if the adapter does not match `model`, or adds virtual tokens.
    """
    from peft import PeftModel  # Slow to import, and rarely needed.

    try:
        # By default peft skips weights that match no module, so the adapter would be incomplete.
        adapted = PeftModel.from_pretrained(
            model, files.directory, torch_device="cpu", strict_adapter_check="error"
        )
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The adapter {files.name} does not fit its base model: {shorten(str(error), 400)}"
        ) from error
    if adapted.active_peft_config.is_prompt_learning:
        raise InputError(
            f"{files.name} adds virtual tokens; expected an adapter that can be merged."
        )
    return adapted.eval()


def _untie_adapted_weights(model: Any) -> None:
    """Copy each shared weight that a merge will modify, so that tied modules are unchanged."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    reference_counts = Counter(
        weight for module in model.modules() for weight in module.parameters(False)
    )
    adapted_layers = [
        module.get_base_layer() for module in model.modules() if isinstance(module, BaseTunerLayer)
    ]
    for layer in adapted_layers:
        for name, weight in list(layer.named_parameters(recurse=False)):
            if reference_counts[weight] > 1:
                reference_counts[weight] -= 1
                setattr(layer, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
                model.config.tie_word_embeddings = False


def _compute_log_probs(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=ids, use_cache=False).logits
    return logits.float().log_softmax(-1)


@torch.no_grad()
def merge_adapter(adapted: Any, name: str, ids: Tensor, fp32_logits: Tensor | None) -> Any:
    """Return the transformers model with the adapter applied.

    On a quantized base the adapter's layers stay unmerged, because requantizing the merged
    weights would round much of the adapter away.

    Args:
        adapted: The result of `attach_adapter`. It is modified in place.
        name: The adapter's name, for error messages.
        ids: Token ids [batch, time] on which logit parity is checked.
        fp32_logits: The unmerged adapter's fp32 logits for `ids`, or None if it runs in fp32.

    Raises:
        InputError: The adapter cannot be merged, or merging changes its logits.
    """
    unmerged = _compute_log_probs(adapted, ids)
    expected = unmerged if fp32_logits is None else fp32_logits.log_softmax(-1)
    model = adapted.get_base_model()
    if not getattr(model, "is_quantized", False):
        _untie_adapted_weights(model)
        try:
            model = adapted.merge_and_unload()
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise InputError(f"The adapter {name} cannot be merged: {error}") from error
    parity_error = float((_compute_log_probs(model, ids) - expected).abs().mean())
    max_error = MAX_FP32_ERROR + MAX_ROUNDING_RATIO * float((unmerged - expected).abs().mean())
    if not parity_error <= max_error:
        raise InputError(
            f"Logit parity failed for the adapter {name}: merging changes its log-probabilities "
            f"by {parity_error:.3g} nats on average, and at most {max_error:.3g} is allowed."
        )
    return model
