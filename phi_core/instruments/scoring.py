"""Compute PHi and next-token loss for each token of a text.

A text's score does not depend on the other texts: a batch's shape is determined by the length of
its windows, and the noise at each position is fixed.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from phi_core.data.batches import Batch, Window, group_by_length
from phi_core.data.micro_batches import BatchSplitter
from phi_core.data.tokenizer import TextTokenizer
from phi_core.errors import InputError
from phi_core.instruments.spans import WindowSpan, iterate_spans
from phi_core.intervals import Array
from phi_core.layers.base import NOISE_SEED, PhiLayer
from phi_core.models.kernels import select_kernels
from phi_core.models.loading import LoadedModel
from phi_core.progress import ProgressCallback, scale_progress
from phi_core.schemas.texts import Text

GROUP_TOKENS = 32_768
"""Texts are scored in groups of about this many tokens, so that memory use is bounded."""
BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
"""The number of tokens in one batch, by device type."""


def render_text(text: Text, tokenizer: TextTokenizer) -> str:
    """Return the model's whole input for `text`: the prompt and text, or the rendered chat."""
    if text.messages is None:
        return (text.prompt or "") + (text.text or "")
    return tokenizer.render_chat([message.model_dump() for message in text.messages])


def split_prompt(text: Text, tokenizer: TextTokenizer) -> tuple[str, str]:
    """Return (context that is not scored, scored text)."""
    if text.messages is None:
        return text.prompt or "", text.text or ""
    if text.messages[-1].role != "assistant":
        return "", render_text(text, tokenizer)
    return tokenizer.split_last_answer([message.model_dump() for message in text.messages])


class TokenMetrics(NamedTuple):
    """The metrics of each token of a text, or of a window, in nats."""

    loss: Array
    """[tokens]: the unmodified model's next-token loss."""
    phi: Array
    """[layers, tokens], in the order of `Scorer.layers`."""


@dataclass
class TokenizedText:
    """One text's tokens and, after scoring, their metrics."""

    source: Text
    ids: list[int]
    """The prompt's token ids, followed by the scored ones."""
    prompt_length: int
    token_texts: list[str]
    """The substring of each scored token. Their concatenation is the scored text."""
    metrics: TokenMetrics = field(init=False)
    """The metrics of the scored tokens, set by `Scorer`."""

    @classmethod
    def from_text(cls, source: Text, tokenizer: TextTokenizer) -> Self:
        """Tokenize `source`. Raises InputError if it has no token to score."""
        prompt, text = split_prompt(source, tokenizer)
        # Tokenized together, as in the model's normal input. A token that spans both is scored.
        ids, end_offsets = tokenizer.encode_with_offsets(prompt + text)
        prompt_length = next(
            (index for index, end in enumerate(end_offsets) if end > len(prompt)), len(ids)
        )
        if prompt_length == len(ids):
            raise InputError(f"the tokenizer returns no token for the text {text[:40]!r}.")
        inner_offsets = [end - len(prompt) for end in end_offsets[prompt_length:-1]]
        # The running maximum keeps the boundaries ascending if a tokenizer's offsets are not.
        boundaries = accumulate([0, *inner_offsets, len(text)], max)
        pieces = [text[start:end] for start, end in pairwise(boundaries)]
        return cls(source, ids, prompt_length, pieces)

    def iterate_spans(self, window_size: int) -> Iterator[WindowSpan]:
        """Yield the windows, of at most `window_size` tokens, in which this text is scored."""
        return iterate_spans(len(self.ids), self.prompt_length, window_size)

    def count_unseen_prompt_tokens(self, window_size: int) -> int:
        """Count the prompt tokens that precede the first window of `window_size` tokens."""
        return next(self.iterate_spans(window_size)).start

    def store_window_metrics(self, span: WindowSpan, window_metrics: TokenMetrics) -> None:
        """Copy the scored positions of the window `span` into `metrics`."""
        tokens = slice(span.scored_start - self.prompt_length, span.end - self.prompt_length)
        self.metrics.loss[tokens] = window_metrics.loss[span.scored_positions]
        self.metrics.phi[:, tokens] = window_metrics.phi[:, span.scored_positions]


class Scorer:
    """Scores texts with any number of layers, in one forward pass of the unmodified model.

    Args:
        model: The model in which the layers were trained.
        layers: The layers by block index. They are moved to the model's device.
        context: The sweep's context length in tokens, including the start token.
    """

    def __init__(self, model: LoadedModel, layers: Mapping[int, PhiLayer], context: int) -> None:
        device = model.hooked_model.device
        self.model, self.context = model, context
        self.layers = {layer_index: layer.to(device) for layer_index, layer in layers.items()}
        self._splitter = BatchSplitter("scoring")
        self._noise: dict[int, Tensor] = {}
        for layer_index, layer in layers.items():
            generator = torch.Generator().manual_seed(NOISE_SEED)  # The same on every device.
            noise = torch.randn(context - 1, layer.latent, generator=generator)
            self._noise[layer_index] = noise.to(device)

    def score_texts(
        self, texts: Iterable[Text], on_progress: ProgressCallback
    ) -> Iterator[TokenizedText]:
        """Score `texts` lazily, and yield them in order with their `metrics`.

        `on_progress` receives the number of texts scored so far, which may be fractional.

        Raises:
            InputError: A text cannot be tokenized. The message names its origin.
        """
        scored_count = 0
        for group in self._tokenize_in_groups(texts):
            group_end = scored_count + len(group)
            self._score_group(group, scale_progress(on_progress, scored_count, group_end))
            scored_count = group_end
            yield from group

    def _tokenize_in_groups(self, texts: Iterable[Text]) -> Iterator[list[TokenizedText]]:
        group: list[TokenizedText] = []
        token_count = 0
        for text in texts:
            try:
                tokenized = TokenizedText.from_text(text, self.model.tokenizer)
            except InputError as error:
                raise InputError(f"{text.get_origin()}: {error}") from error
            group.append(tokenized)
            token_count += len(tokenized.ids)
            if token_count >= GROUP_TOKENS:
                yield group
                group, token_count = [], 0
        yield group

    def _score_group(self, texts: list[TokenizedText], on_progress: ProgressCallback) -> None:
        """Set the `metrics` of `texts`. `on_progress` receives the fraction of windows scored."""
        for text in texts:
            text.metrics = TokenMetrics(
                loss=np.full(len(text.token_texts), np.nan),
                phi=np.full((len(self.layers), len(text.token_texts)), np.nan),
            )
        spans = [(text, span) for text in texts for span in text.iterate_spans(self.context - 1)]
        windows: list[Window] = [text.ids[span.start : span.end] for text, span in spans]
        scored_count = 0
        for window_indices, batch_metrics in self._score_windows(windows):
            for window_index, window_metrics in zip(window_indices, batch_metrics, strict=True):
                text, span = spans[window_index]
                text.store_window_metrics(span, window_metrics)
            scored_count += len(window_indices)
            on_progress(scored_count / len(windows))

    def _score_windows(
        self, windows: list[Window]
    ) -> Iterator[tuple[list[int], list[TokenMetrics]]]:
        """Yield each batch's indices into `windows`, and the metrics of those windows."""
        batch_tokens = BATCH_TOKENS.get(self.model.hooked_model.device.type, BATCH_TOKENS["cpu"])
        for row_count, length, indices in group_by_length(windows, batch_tokens, self.context):
            batch_windows = [windows[index] for index in indices]
            score_batch = partial(self._score_batch, batch_windows, row_count, length)
            with select_kernels(self.model.hooked_model):
                batch_metrics = self._splitter.run_with_retry(score_batch)
            yield indices, batch_metrics

    def _score_batch(
        self, windows: list[Window], row_count: int, length: int
    ) -> list[TokenMetrics]:
        """Return each window's metrics. The batch is padded to the shape [row_count, length]."""
        start_token, device = self.model.tokenizer.start_token_id, self.model.hooked_model.device
        padded_windows = windows + [[]] * (row_count - len(windows))
        metrics = []
        for rows in self._splitter.split_rows(row_count, length):
            if rows.start < len(windows):
                batch = Batch.from_windows(padded_windows[rows], [], length, start_token, device)
                metrics += self._score_micro_batch(batch)
        return metrics[: len(windows)]

    @torch.no_grad()
    def _score_micro_batch(self, batch: Batch) -> list[TokenMetrics]:
        """Return each row's metrics, for every position after the start token."""
        hooked_model = self.model.hooked_model
        phi_by_index: dict[int, Tensor] = {}

        def record_phi(layer_index: int, states: Tensor) -> Tensor:
            if layer_index in self.layers:
                layer, noise = self.layers[layer_index], self._noise[layer_index]
                _, phi_by_index[layer_index] = layer.compute_latents_and_phi(
                    states.to(hooked_model.device), noise[: batch.mask.shape[1]]
                )
            return states

        features = hooked_model.compute_final_hidden_states(batch.ids, edit=record_phi)
        loss = hooked_model.head.compute_loss(features[:, :-1], batch.ids[:, 1:])
        phi = torch.stack([phi_by_index[layer_index] for layer_index in self.layers], 1)
        return list(map(TokenMetrics, loss.cpu().numpy(), phi.cpu().numpy()))
