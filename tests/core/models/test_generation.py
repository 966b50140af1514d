import re
from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from phi_core.errors import InputError
from phi_core.models.generation.decoding import (
    BatchedCacheBackend,
    PackedCacheBackend,
    UncachedBackend,
)
from phi_core.models.generation.generator import TextGenerator, filter_top_k_top_p
from phi_core.models.loading import ModelLoader
from tests.core.models.test_models import FAMILIES
from tests.support import tiny

PROMPTS = ["The same opening, then one", "The same opening, then quite another ending", "The same"]


@pytest.mark.parametrize(
    ("family", "backend_class"),
    [
        ("llama", PackedCacheBackend),
        ("gpt2", PackedCacheBackend),
        ("gemma2", BatchedCacheBackend),
        ("qwen3_5_text", BatchedCacheBackend),
        ("bloom", BatchedCacheBackend),
        ("mamba", UncachedBackend),
    ],
)
def test_greedy_completions_match_transformers_generate(family, backend_class, tokenizer, tmp_path):
    model = ModelLoader("cpu").load(
        str(tiny.save_model(tmp_path, tokenizer, family, **FAMILIES[family]))
    )
    generator = TextGenerator(model, 10, None)
    assert generator.backend_class is backend_class
    for prompt, [greedy, _] in zip(PROMPTS, generator.generate(PROMPTS, [None, "a"]), strict=True):
        ids = torch.tensor([model.tokenizer.encode_prompt(prompt)])
        expected = model.hooked_model.model.model.generate(ids, max_new_tokens=10, do_sample=False)
        assert prompt + greedy.text == tokenizer.decode(expected[0], skip_special_tokens=True)


@pytest.mark.parametrize("backend_class", [BatchedCacheBackend, UncachedBackend])
def test_all_backends_generate_the_same_completions(model, backend_class):
    generator = TextGenerator(model, 12, None)
    expected = generator.generate(PROMPTS, [None, "a", "b"])
    generator.backend_class = backend_class
    assert generator.generate(PROMPTS, [None, "a", "b"]) == expected


def test_completion_depends_only_on_prompt_and_seed(model):
    generator = TextGenerator(model, 12, None)
    completions = generator.generate([*PROMPTS, PROMPTS[0]], ["a", "b", "c"])
    assert completions[0] == completions[3] and len(set(completions[0])) == 3
    assert generator.generate(PROMPTS[1:2], ["c"]) == [completions[1][2:]]


def test_distribution_matches_full_vocabulary_logits_processors():
    logits = 2 * torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    expected = logits
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(20), TopPLogitsWarper(0.8)):
        expected = warper(None, expected)
    actual = torch.zeros_like(logits)
    for row, distribution in zip(actual, filter_top_k_top_p(logits), strict=True):
        row[distribution.token_ids] = torch.tensor(distribution.probabilities)
    assert torch.allclose(actual, expected.softmax(-1), atol=1e-6)


def test_tied_logits_keep_the_highest_ranked_tokens():
    logits = torch.tensor([[1.0] * 3 + [0.0] * 47])
    [distribution] = filter_top_k_top_p(logits)
    # Top-k keeps 17 of the 47 tied tokens. With 12 of them, the probability first exceeds 0.8.
    is_kept = [probability > 0 for probability in distribution.probabilities]
    assert is_kept == [True] * 15 + [False] * 5


def test_sample_frequency_matches_the_distribution(model):
    seeds = list(map(str, range(2000)))
    [completions] = TextGenerator(model, 1, None).generate(PROMPTS[:1], seeds)
    ids = torch.tensor([model.tokenizer.encode_prompt(PROMPTS[0])])
    [distribution] = filter_top_k_top_p(model.hooked_model.model(ids)[:, -1])
    top_token = model.tokenizer.hf_tokenizer.decode(distribution.token_ids[:1])
    frequency = Counter(completion.text for completion in completions)[top_token] / len(seeds)
    assert frequency == pytest.approx(distribution.probabilities[0], abs=0.04)


def test_completion_ends_at_stop_pattern_or_is_marked_cut_short(model):
    [[full_length]] = TextGenerator(model, 20, None).generate(PROMPTS[:1], [None])
    letter = re.search("[a-z]", full_length.text)
    [[stopped]] = TextGenerator(model, 20, re.compile(letter[0])).generate(PROMPTS[:1], [None])
    assert full_length.cut_short and stopped == (full_length.text[: letter.start()], False)
    with pytest.raises(InputError, match="do not fit the 128"):
        TextGenerator(model, 128, None).generate(PROMPTS, [None])
