"""Which tokens of a chat are scored, and that the rendered chat does not depend on the date."""

import copy
import json
from datetime import UTC, datetime

import pytest

from phi_core.data.corpus.stored import Document
from phi_core.data.tokenizer import TextTokenizer
from phi_core.errors import InputError
from tests.support import tiny

SYSTEM_IN_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}"
    "{{ m.content }}[/Q]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
CHAT_ML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% for call in m.tool_calls %}<call>{{ call.name }}</call>{% endfor %}<|end|>\n{% endfor %}"
)
THINKING_GENERATION_PROMPT = (
    CHAT_ML + "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}"
)
EMPTY_THINKING_BLOCK = (
    "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}"
    "<think></think>{% endif %}{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def build_chat(answer, **answer_fields):
    return {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Where?"},
            {"role": "assistant", "content": answer, **answer_fields},
        ]
    }


def build_tokenizer(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return TextTokenizer(tokenizer)


@pytest.fixture
def score_with_template(instrument, monkeypatch):
    def score_text(template, text):
        monkeypatch.setattr(instrument.model.tokenizer.hf_tokenizer, "chat_template", template)
        return instrument.score(text, allow_flagged=True)[0]

    return score_text


def test_answer_is_scored_with_prefix_of_full_rendered_chat(score_with_template):
    result = score_with_template(SYSTEM_IN_LAST_TURN, build_chat("At sea."))
    expected = score_with_template(None, {"prompt": "[Q]Where?[/Q]", "text": "At sea."})
    assert result == expected


@pytest.mark.parametrize(
    ("template", "chat", "expected"),
    [
        (CHAT_ML, build_chat("  At sea.\n"), "At sea."),
        (CHAT_ML, build_chat("Where?"), "Where?"),
        (CHAT_ML, build_chat("end"), "end"),
        (CHAT_ML, build_chat("It ends in <|end|>"), "It ends in <|end|>"),
        (CHAT_ML, build_chat("", tool_calls=[{"name": "find"}]), "<call>find</call>"),
        (CHAT_ML, {"messages": [{"role": "assistant", "content": "Alone."}]}, "Alone."),
        (THINKING_GENERATION_PROMPT, build_chat("<b>At sea.</b>"), "<b>At sea.</b>"),
        (EMPTY_THINKING_BLOCK, build_chat("At sea."), "At sea."),
    ],
)
def test_only_answer_tokens_are_scored(score_with_template, template, chat, expected):
    assert "".join(token.text for token in score_with_template(template, chat).tokens) == expected


@pytest.mark.parametrize(
    ("template", "answer", "cause"),
    [(CHAT_ML, " ", "is empty"), ("{{ messages[0].content }}", "At sea.", "does not print")],
)
def test_chat_without_answer_tokens_is_rejected(score_with_template, template, answer, cause):
    with pytest.raises(InputError, match=f"row_index 0: .*{cause}"):
        score_with_template(template, build_chat(answer))


@pytest.mark.parametrize("date_format", ["%d %b %Y", "%B %-d, %Y", "%Y-%m-%d %H:%M %A", "%%d 5%%"])
def test_documents_and_questions_render_fixed_template_date(tokenizer, date_format):
    date_line = "  {% if strftime_now is defined %}\n{{ 'On ' + strftime_now(FORMAT) }}{% endif %}"
    with_date = build_tokenizer(
        tokenizer, date_line.replace("FORMAT", repr(date_format)) + tiny.CHAT_TEMPLATE
    )
    expected_date = datetime(2024, 7, 26, tzinfo=UTC).strftime(date_format)
    expected = build_tokenizer(tokenizer, f"On {expected_date}{tiny.CHAT_TEMPLATE}")
    assert with_date.render_question("Where?") == expected.render_question("Where?")
    documents = [Document(json.dumps(build_chat("At sea.")["messages"]), is_chat=True)]
    assert with_date.encode_documents(documents) == expected.encode_documents(documents)


def test_scoring_renders_fixed_template_date(score_with_template):
    date_prefixes = ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024")
    chat = build_chat("At sea.")
    with_date, expected = (
        score_with_template(prefix + SYSTEM_IN_LAST_TURN, chat) for prefix in date_prefixes
    )
    assert with_date == expected
