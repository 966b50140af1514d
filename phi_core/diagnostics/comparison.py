"""A small trained model, and the comparison of its sweep on a device with its sweep on the CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from phi_core.data.corpus.stored import Corpus
from phi_core.data.tokenizer import TextTokenizer
from phi_core.diagnostics.synthetic import LlamaShape, build_llama, pretrain_model, train_tokenizer
from phi_core.schemas.scoring_results import ScoredText
from phi_core.schemas.sweep_results import SweepResult

SHAPE = LlamaShape(128, 256, 3, 2, 2, 512)
PRETRAINING_STEPS, PRETRAINING_BATCH_SHAPE = 150, (8, 64)
SWEEP_OPTIONS: dict[str, Any] = {"budget": "quick", "steps": 30, "context": 64, "layers": [0, 1]}
LOSS_TOLERANCE = 0.02
"""In nats per token, for a loss that involves no random number."""
SCORE_RELATIVE_TOLERANCE = 0.02
TRAINED_TOLERANCE, TRAINED_RELATIVE_TOLERANCE = 0.01, 0.1
"""Devices draw different noise, so their layers differ as two seeds' do: by 0.001 nats in the
objective and 5% in the KL. An untrained layer differs by 0.02 nats and 33%."""


@dataclass(frozen=True)
class Comparison:
    quantity: str
    device_value: float | None
    cpu_value: float | None
    tolerance: float

    @property
    def agrees(self) -> bool:
        if self.device_value is None or self.cpu_value is None:
            return False
        return abs(self.device_value - self.cpu_value) <= self.tolerance


def save_test_model(directory: Path, corpus: Corpus) -> Any:
    """Train a model of `SHAPE` on the CPU, save it in `directory`, and return its tokenizer."""
    texts = [document.text for _, document in corpus]
    tokenizer = train_tokenizer(texts, SHAPE.vocab_size)
    model = build_llama(SHAPE, torch.device("cpu"), torch.float32)
    pretrain_model(
        model,
        TextTokenizer(tokenizer).encode_texts(texts),
        PRETRAINING_STEPS,
        PRETRAINING_BATCH_SHAPE,
    )
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return tokenizer


def compare_sweeps(on_device: SweepResult, on_cpu: SweepResult) -> list[Comparison]:
    """Compare two sweeps of the same layers."""
    comparisons = [
        Comparison("baseline_loss", on_device.baseline_loss, on_cpu.baseline_loss, LOSS_TOLERANCE)
    ]
    for actual, expected in zip(on_device.layers, on_cpu.layers, strict=True):
        prefix = f"layer {actual.layer}"
        for name in ("objective", "output_kl"):
            values = getattr(actual, name), getattr(expected, name)
            comparisons.append(Comparison(f"{prefix} {name}", *values, TRAINED_TOLERANCE))
        tolerance = TRAINED_RELATIVE_TOLERANCE * (expected.mean_kl or 0)
        comparisons.append(
            Comparison(f"{prefix} mean_kl", actual.mean_kl, expected.mean_kl, tolerance)
        )
    return comparisons


def compare_scores(on_device: ScoredText, on_cpu: ScoredText) -> list[Comparison]:
    """Compare the scores that one instrument gives one text."""
    return [
        Comparison(
            "a text's phi", on_device.phi, on_cpu.phi, SCORE_RELATIVE_TOLERANCE * (on_cpu.phi or 0)
        ),
        Comparison("a text's loss", on_device.loss, on_cpu.loss, LOSS_TOLERANCE),
    ]
