"""Models and a corpus that need no download. The text is the source of installed libraries."""

import random
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import torch

from benchmarks.common import print_result
from phi_core import Corpus
from phi_core.data.tokenizer import TextTokenizer
from phi_core.diagnostics.synthetic import (
    LlamaShape,
    build_llama,
    get_fastest_dtype,
    pretrain_model,
    train_tokenizer,
    wrap_unsaved_model,
)
from phi_core.models.loading import LoadedModel

SHAPES = {
    "llama-3.1-8b": LlamaShape(4096, 14336, 32, 32, 8, 128_256, tie_word_embeddings=False),
    "llama-3.2-3b": LlamaShape(3072, 8192, 28, 24, 8, 128_256),
    "smollm2-135m": LlamaShape(576, 1536, 30, 9, 3, 49_152),
    "narrow-30": LlamaShape(72, 192, 30, 3, 1, 8192),
    "tiny": LlamaShape(32, 64, 2, 2, 2, 384),
}
SOURCE_PACKAGES = ("torch", "scipy", "sympy", "sklearn", "pandas", "statsmodels", "numpy")
MAX_TOKENIZER_SIZE = 8192
MAX_FILE_CHARS = 40_000
PRETRAINING_BATCH_SHAPE = 64, 256


def read_source_files() -> Iterator[str]:
    """The first `MAX_FILE_CHARS` of each Python file of `SOURCE_PACKAGES`, in a fixed order."""
    roots = [Path(find_spec(name).origin).parent for name in SOURCE_PACKAGES]
    paths = sorted(path for root in roots for path in root.rglob("*.py"))
    for path in random.Random(0).sample(paths, len(paths)):
        yield path.read_text(encoding="utf-8", errors="replace")[:MAX_FILE_CHARS]


def build_corpus(character_count: int) -> Corpus:
    texts = []
    for text in read_source_files():
        texts.append(text)
        if (character_count := character_count - len(text)) <= 0:
            break
    return Corpus.from_texts(texts, "library source")


def build_tokenizer(shape: str):
    size = min(MAX_TOKENIZER_SIZE, SHAPES[shape].vocab_size)
    return train_tokenizer(islice(read_source_files(), size // 40), size)


def build_random_model(shape: str, device: torch.device) -> LoadedModel:
    model = build_llama(SHAPES[shape], device, get_fastest_dtype(device))
    return wrap_unsaved_model(model, build_tokenizer(shape), f"random {shape}")


def build_trained_model(
    shape: str, device: torch.device, steps: int, corpus: Corpus
) -> LoadedModel:
    """Train a language model from scratch on `corpus`, so that a layer has something to keep."""
    model, tokenizer = build_llama(SHAPES[shape], device, torch.float32), build_tokenizer(shape)
    documents = TextTokenizer(tokenizer).encode_texts([document.text for _, document in corpus])
    loss = pretrain_model(model, documents, steps, PRETRAINING_BATCH_SHAPE)
    print_result(pretrained=shape, steps=steps, corpus_tokens=sum(map(len, documents)), loss=loss)
    for parameter in model.parameters():  # The rotary frequencies are buffers, and stay fp32.
        parameter.data = parameter.data.to(get_fastest_dtype(device))
    return wrap_unsaved_model(model, tokenizer, f"{shape} trained for {steps} steps")
