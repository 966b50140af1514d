"""Sample completions as a prefix tree: sequences with the same tokens share one row."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopPLogitsWarper

from phi_core.errors import InputError
from phi_core.models.generation.decoding import DecodingBackend, select_decoding_backend
from phi_core.models.loading import LoadedModel
from phi_core.models.pretrained import get_transformers_model

TEMPERATURE, TOP_P, TOP_K = 0.7, 0.8, 20
_LOGITS_PROCESSORS: Any = LogitsProcessorList(
    [TemperatureLogitsWarper(TEMPERATURE), TopPLogitsWarper(TOP_P)]
)


class Completion(NamedTuple):
    text: str
    cut_short: bool
    """Whether generation stopped at `max_tokens`."""


class TokenDistribution(NamedTuple):
    """The candidates for one row's next token, in descending order of probability."""

    token_ids: list[int]
    probabilities: list[float]

    def choose_token(self, rng: random.Random | None) -> int:
        """Sample a token id with one draw from `rng`. If it is None, take the most probable."""
        return rng.choices(self.token_ids, self.probabilities)[0] if rng else self.token_ids[0]


@dataclass
class _Sequence:
    """The generation state of one prompt and seed."""

    ids: list[int]
    """The prompt, followed by the tokens generated so far."""
    prompt_length: int
    rng: random.Random | None
    """None for greedy decoding."""
    row_index: int = 0
    """Its current row in the backend."""
    completion: Completion | None = None
    """None until the sequence is finished."""


def _get_common_prefix_length(prompt_ids: Sequence[list[int]]) -> int:
    for position, ids in enumerate(zip(*prompt_ids, strict=False)):
        if len(set(ids)) > 1:
            return position
    return min(map(len, prompt_ids))


def filter_top_k_top_p(logits: Tensor) -> list[TokenDistribution]:
    """Apply `TOP_K`, `TEMPERATURE` and `TOP_P` to each row of `logits` [rows, vocab]."""
    # `TopKLogitsWarper` also keeps all tokens tied with the k-th, which is common in bf16, and
    # returns the whole vocabulary, which top-p would then sort.
    top_k = logits.float().topk(min(TOP_K, logits.shape[-1]))
    probabilities = _LOGITS_PROCESSORS(None, top_k.values).softmax(-1)
    # Top-p drops arbitrary ones among tied logits. Sorting keeps those that `topk` ranks first.
    probabilities = probabilities.sort(descending=True).values
    return list(map(TokenDistribution, top_k.indices.tolist(), probabilities.tolist()))


class TextGenerator:
    """Generates text until an end-of-sequence token, `stop_pattern` or `max_tokens`.

    Args:
        model: A transformers model. A wrapped module raises InputError.
        max_tokens: The maximum number of new tokens in a completion.
        stop_pattern: A completion ends before the first match, if this is not None.
    """

    def __init__(
        self, model: LoadedModel, max_tokens: int, stop_pattern: re.Pattern[str] | None
    ) -> None:
        self.model, self.max_tokens, self.stop_pattern = model, max_tokens, stop_pattern
        self.backend_class = select_decoding_backend(model.hooked_model)
        model_eos = get_transformers_model(model.hooked_model).generation_config.eos_token_id
        self._eos_token_ids = {
            model.tokenizer.hf_tokenizer.eos_token_id,
            *(model_eos if isinstance(model_eos, list) else [model_eos]),
        }

    def check_context_length(self, prompt_ids: Sequence[int]) -> None:
        """Raise InputError if `prompt_ids` and `max_tokens` exceed the model's context length."""
        context_limit = self.model.context_limit
        if context_limit and len(prompt_ids) + self.max_tokens > context_limit:
            raise InputError(
                f"A prompt of {len(prompt_ids)} tokens and max_tokens={self.max_tokens} do not fit "
                f"the {context_limit}-token context of {self.model.info.name}."
            )

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[str],
        seeds: Sequence[str | None],
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> list[list[Completion]]:
        """Return a completion for each prompt and seed, indexed [prompt][seed].

        A completion depends only on its prompt and seed. A seed of None selects greedy decoding.
        `check_cancelled` is called before each forward pass, and may raise.

        Raises:
            InputError: A prompt and `max_tokens` exceed the model's context length.
        """
        prompt_ids = [self.model.tokenizer.encode_prompt(prompt) for prompt in prompts]
        self.check_context_length(max(prompt_ids, key=len))
        sequences_by_prompt = [
            [
                _Sequence(list(ids), len(ids), None if seed is None else random.Random(seed))
                for seed in seeds
            ]
            for ids in prompt_ids
        ]
        backend = self.backend_class(self.model.hooked_model)
        unfinished = [sequence for sequences in sequences_by_prompt for sequence in sequences]
        # The first step is the common prefix. Later steps end with the shortest sequence.
        start, end = 0, max(1, _get_common_prefix_length(prompt_ids))
        while unfinished:
            check_cancelled()
            self._run_step(backend, unfinished, start, end)
            unfinished = [sequence for sequence in unfinished if sequence.completion is None]
            start, end = end, min((len(sequence.ids) for sequence in unfinished), default=0)
        return [
            [sequence.completion for sequence in sequences if sequence.completion is not None]
            for sequences in sequences_by_prompt
        ]

    def _run_step(
        self, backend: DecodingBackend, sequences: Sequence[_Sequence], start: int, end: int
    ) -> None:
        """Run the tokens `start:end`, and append a token to each sequence of length `end`."""
        row_indices: dict[tuple[int, ...], int] = {}
        for sequence in sequences:
            parent_and_ids = sequence.row_index, *sequence.ids[start:end]
            sequence.row_index = row_indices.setdefault(parent_and_ids, len(row_indices))
        rows = torch.tensor(list(row_indices), device=self.model.hooked_model.device)
        distributions = filter_top_k_top_p(backend.extend_rows(rows[:, 0], rows[:, 1:]))
        for sequence in sequences:
            if len(sequence.ids) == end:  # A longer sequence is still within its prompt.
                sequence.ids.append(distributions[sequence.row_index].choose_token(sequence.rng))
                sequence.completion = self._build_completion_if_finished(sequence)

    def _build_completion_if_finished(self, sequence: _Sequence) -> Completion | None:
        has_eos = sequence.ids[-1] in self._eos_token_ids
        new_ids = sequence.ids[sequence.prompt_length : -1 if has_eos else None]
        # Some tokenizers strip a leading space, so decoding starts at the prompt's last token.
        last_prompt_id = sequence.ids[sequence.prompt_length - 1]
        decode = self.model.tokenizer.hf_tokenizer.decode
        text = decode([last_prompt_id, *new_ids], clean_up_tokenization_spaces=False)
        text = text.removeprefix(decode([last_prompt_id]))
        if self.stop_pattern and (stop_match := self.stop_pattern.search(text)):
            return Completion(text[: stop_match.start()], cut_short=False)
        if has_eos or len(new_ids) >= self.max_tokens:
            return Completion(text, cut_short=not has_eos)
        return None
