"""Build a model's modules from its configuration, without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from phi_core.errors import InputError
from phi_core.models.files import ModelFiles
from phi_core.models.pretrained import read_config


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Convert the errors that transformers raises for an invalid model `name` to InputError."""
    try:
        yield
    except InputError:
        raise
    except (SafetensorError, ValueError, ImportError, OSError) as error:
        raise InputError(f"The weights of {name} cannot be loaded: {error}") from error
    except KeyError as error:  # An unknown activation function or position embedding type.
        raise InputError(
            f"{name} names {error}, unknown to transformers {transformers.__version__}."
        ) from error


def select_attention_implementation(config: Any) -> str:
    """Return "sdpa" where it computes the attention that `config` describes, else "eager"."""
    # Only eager attention applies a soft cap.
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return "sdpa" if model_class._supports_sdpa and not has_soft_cap else "eager"


def build_model(files: ModelFiles, dtype: torch.dtype) -> Any:
    """Instantiate the model, or an adapter's base, on the default device with no weights loaded."""
    config = read_config(files)
    with translate_load_errors(files.name):
        return transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=dtype,
            attn_implementation=select_attention_implementation(config),
            trust_remote_code=False,
        )
