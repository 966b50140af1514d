"""Convert text and chats to token ids, identically for corpora and for scoring."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from phi_core.data.corpus.stored import Document
from phi_core.data.template_date import pin_template_date
from phi_core.errors import InputError

_ANSWER_PLACEHOLDER = "PHISWEEP0ANSWER0PLACEHOLDER"


def _measure_common_prefix(first: str, second: str) -> int:
    for index, (first_character, second_character) in enumerate(zip(first, second, strict=False)):
        if first_character != second_character:
            return index
    return min(len(first), len(second))


class TextTokenizer:
    """Wraps a transformers tokenizer.

    The start token is BOS, or EOS if there is no BOS. Encoded texts omit it, since a batch prepends
    exactly one to each window. The `encode_*` methods raise `InputError` for a token id that is
    outside the model's vocabulary.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf_tokenizer = hf_tokenizer
        start_token_id = hf_tokenizer.bos_token_id
        if start_token_id is None:
            start_token_id = hf_tokenizer.eos_token_id
        if start_token_id is None:
            raise InputError("The tokenizer has neither a BOS nor an EOS token to start a window.")
        self.start_token_id: int = start_token_id
        self.model_vocabulary_size: int | None = None
        """Set once the model is loaded. A tokenizer can have added tokens that the model lacks."""

    def _check_ids(self, ids: list[int]) -> list[int]:
        vocabulary_size = self.model_vocabulary_size
        if vocabulary_size is not None and (largest_id := max(ids, default=0)) >= vocabulary_size:
            raise InputError(
                f"The token {self.hf_tokenizer.convert_ids_to_tokens(largest_id)!r} has the id "
                f"{largest_id}, but the model's vocabulary has only {vocabulary_size} entries. "
                "Remove it from the text, or resize the model's embedding."
            )
        return ids

    def _get_content_start(self, ids: list[int]) -> int:
        """Return 1 if `ids` begins with the start token, as a rendered chat can, and 0 if not."""
        return int(ids[:1] == [self.start_token_id])

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without the start token."""
        if not texts:
            return []
        encoding = self.hf_tokenizer(list(texts), add_special_tokens=False, verbose=False)
        return [
            self._check_ids(ids[self._get_content_start(ids) :]) for ids in encoding["input_ids"]
        ]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        """Return the token ids, and the character offset in `text` at which each token ends."""
        encoding = self.hf_tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        start = self._get_content_start(encoding["input_ids"])
        end_offsets = [end for _, end in encoding["offset_mapping"][start:]]
        return self._check_ids(encoding["input_ids"][start:]), end_offsets

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = False,
        **template_variables: Any,
    ) -> str:
        """Render `messages` with the chat template, whose date is `TEMPLATE_DATE`.

        Raises:
            InputError: The tokenizer has no chat template, or the template rejects `messages`.
        """
        if not self.hf_tokenizer.chat_template:
            raise InputError("The text is a chat, but this model's tokenizer has no chat template.")
        try:
            return str(
                self.hf_tokenizer.apply_chat_template(
                    list(messages),
                    chat_template=pin_template_date(self.hf_tokenizer.get_chat_template()),
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    **template_variables,
                )
            )
        except TemplateError as error:
            raise InputError(f"The model's chat template rejected `messages`: {error}") from error

    def split_last_answer(self, messages: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
        """Render a chat that ends in an answer, and return (text before the answer, answer).

        The answer is the last message's `content` and `tool_calls` as the template prints them,
        without the end-of-turn tokens. Raises `InputError` if the template prints no answer.
        """
        # A template may render earlier turns differently once an answer follows them, so the
        # answer is located by comparison with the same chat around a placeholder answer.
        last_message = {key: value for key, value in messages[-1].items() if key != "tool_calls"}
        with_placeholder = self.render_chat(
            [*messages[:-1], last_message | {"content": _ANSWER_PLACEHOLDER}]
        )
        prefix, placeholder, suffix = with_placeholder.rpartition(_ANSWER_PLACEHOLDER)
        if not placeholder:
            raise InputError("The model's chat template does not print the last `content`.")
        rendered = self.render_chat(messages)
        start = _measure_common_prefix(prefix, rendered)
        end = len(rendered) - _measure_common_prefix(suffix[::-1], rendered[start:][::-1])
        if start == end:
            raise InputError("The last message's `content` is empty, so it has no token to score.")
        return rendered[:start], rendered[start:end]

    def render_question(self, text: str) -> str:
        """Return `text` as a generation prompt.

        With a chat template, that is a user turn with thinking disabled. Without, it is one line.
        """
        if not self.hf_tokenizer.chat_template:
            return text.rstrip() + "\n"
        return self.render_chat(
            [{"role": "user", "content": text}], add_generation_prompt=True, enable_thinking=False
        )

    def encode_prompt(self, prompt: str) -> list[int]:
        """Return the ids from which to generate, for a `prompt` from `render_question`.

        The start token is prepended unless there is a chat template, which then controls it.
        """
        ids = self.hf_tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids
        if not self.hf_tokenizer.chat_template:
            ids = [self.start_token_id, *ids]
        return self._check_ids(ids)

    def encode_documents(self, documents: Sequence[Document]) -> list[list[int]]:
        """Return the token ids of each document. Chats are first rendered with the template."""
        texts = [
            self.render_chat(json.loads(document.text)) if document.is_chat else document.text
            for document in documents
        ]
        return self.encode_texts(texts)
