"""Tokenizers and Llama models that are built locally."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from phi_core.data.tokenizer import TextTokenizer
from phi_core.models.devices import has_fast_bf16
from phi_core.models.hooked_model import HookedModel
from phi_core.models.loading import LoadedModel
from phi_core.models.pretrained import Pretrained
from phi_core.schemas.provenance import ModelInfo

START_TOKEN = "<s>"
PRETRAINING_LEARNING_RATE = 1.5e-3


@dataclass(frozen=True)
class LlamaShape:
    """The fields of `transformers.LlamaConfig` that determine the parameters' shapes."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool = True


def train_tokenizer(texts: Iterable[str], vocabulary_size: int) -> Any:
    """A byte-level BPE tokenizer whose only special token is `START_TOKEN`, with the id 0."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size,
        special_tokens=[START_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=START_TOKEN, eos_token=START_TOKEN
    )


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_fast_bf16(device) else torch.float32


def build_llama(shape: LlamaShape, device: torch.device, dtype: torch.dtype) -> Any:
    """A randomly initialised transformers model. This seeds PyTorch's default generators."""
    config = transformers.LlamaConfig(**asdict(shape), bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def pretrain_model(
    model: Any, documents: Sequence[list[int]], steps: int, batch_shape: tuple[int, int]
) -> float:
    """Train an fp32 `model` in place on random windows of `documents`, and return the last loss."""
    device, (row_count, length) = model.device, batch_shape
    tokens = torch.cat([torch.tensor(ids, dtype=torch.long) for ids in documents]).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser,
        PRETRAINING_LEARNING_RATE,
        total_steps=steps + 1,
        pct_start=0.15,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    offsets = torch.arange(length, device=device)
    for _ in range(steps):
        ids = tokens[torch.randint(len(tokens) - length, (row_count, 1), device=device) + offsets]
        ids[:, 0] = model.config.bos_token_id
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bf16(device)):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return float(loss.detach())


def wrap_unsaved_model(model: Any, tokenizer: Any, name: str) -> LoadedModel:
    """Freeze `model` for timing. Its weights are not hashed, so do not save its instruments."""
    hooked_model = HookedModel(Pretrained(model), model.device)
    info = ModelInfo(
        name=name,
        revision="unsaved",
        fingerprint="unsaved",
        architecture=model.config.model_type,
        blocks=len(hooked_model.blocks),
        width=hooked_model.width,
        precision="bf16" if hooked_model.dtype == torch.bfloat16 else "fp32",
        skips_blocks=hooked_model.skips_blocks,
    )
    return LoadedModel(hooked_model, TextTokenizer(tokenizer), info)
