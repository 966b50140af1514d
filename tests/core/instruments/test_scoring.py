import json
from itertools import count, islice
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phi_core
from phi_core import Instrument
from phi_core.errors import InputError
from phi_core.instruments.instrument import build_scorer
from phi_core.instruments.percentile import build_heldout_table, compute_percentile
from phi_core.instruments.spans import WindowSpan
from phi_core.sweeps.runner import SweepRunner
from tests.support import tiny


@pytest.fixture(scope="module")
def score(instrument):
    return lambda texts: instrument.score(texts, allow_flagged=True)


def test_token_losses_match_the_unmodified_model(score, model):
    [result] = score("The value of it")
    ids = torch.tensor(
        [[model.tokenizer.start_token_id, *model.tokenizer.encode_texts(["The value of it"])[0]]]
    )
    expected = torch.nn.functional.cross_entropy(
        model.hooked_model.model(ids)[0, :-1], ids[0, 1:], reduction="none"
    )
    assert [token.loss for token in result.tokens] == pytest.approx(expected.tolist(), abs=1e-4)
    assert result.phi == pytest.approx(sum(token.phi for token in result.tokens) / result.n_tokens)


def test_score_does_not_depend_on_the_batch(score):
    texts = ["a", *tiny.make_documents(20, seed=1), "b c"]
    expected = [token.phi for result in score(texts) for token in result.tokens]
    for results in ([score(text)[0] for text in texts], score(texts[::-1])[::-1]):
        actual = [token.phi for result in results for token in result.tokens]
        assert actual == pytest.approx(expected, rel=1e-5)


@given(st.text(max_size=150), st.text(min_size=1, max_size=150))
def test_every_token_of_the_text_and_none_of_the_prompt_is_scored(score, prompt, text):
    [result] = score({"prompt": prompt, "text": text})
    assert "".join(token.text for token in result.tokens) == text
    assert all(token.phi is not None and token.loss is not None for token in result.tokens)


def test_prompt_is_used_as_context(score):
    unprompted, prompted, concatenated = score(
        [" value", {"prompt": "The", "text": " value"}, "The value"]
    )
    assert prompted.tokens == concatenated.tokens[-unprompted.n_tokens :] != unprompted.tokens


def test_later_windows_of_a_long_text_have_context(score, model):
    text = " ".join(tiny.make_documents(5))
    [ids], [result] = model.tokenizer.encode_texts([text]), score(text)
    assert result.n_tokens == len(ids) > 100
    # Windows of 31 tokens overlap by 3.
    window = torch.tensor([[model.tokenizer.start_token_id, *ids[28:32]]])
    expected = -model.hooked_model.model(window)[0, -2].log_softmax(-1)[ids[31]]
    assert result.tokens[31].loss == pytest.approx(expected.item(), abs=1e-4)


def test_chat_is_rendered_and_its_last_answer_is_scored(score):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    assert score({"messages": messages}) == score(
        {"prompt": "[user] Why?\n[assistant] ", "text": "So."}
    )


def test_extra_fields_are_kept_and_do_not_overwrite_results(score):
    [result] = score({"text": "one", "level": [3], "phi": "mine", "input_phi": 2})
    assert result.model_extra == {"level": [3], "input_input_phi": "mine", "input_phi": 2}
    assert result.phi == score("one")[0].phi


@pytest.mark.parametrize(
    ("text", "positions"),
    [
        (" of" * 5, [*range(5)]),
        ({"prompt": " of" * 9, "text": " of" * 4}, [*range(9, 13)]),
        (" of" * 40, [*range(31), *range(3, 12)]),
    ],
)
def test_percentile_uses_the_same_heldout_positions(instrument, score, text, positions):
    [result] = score(text)
    assert result.n_tokens == len(positions)
    # At `positions`, three of four windows have a lower PHi. Elsewhere, all have a much higher one.
    table = np.full((4, 31), 1000 * result.phi)
    table[:, positions] = result.phi * np.array([[0.97], [0.98], [0.99], [1.01]])
    with_table = Instrument(instrument.metadata, instrument.layer, instrument.model, table)
    assert with_table.score(text, allow_flagged=True)[0].percentile == 75


def test_instrument_stores_the_phi_of_each_heldout_token(instrument, model, corpus):
    windows = SweepRunner(instrument.metadata.spec, model, corpus).evaluation_set.windows
    assert min(map(len, windows)) < 31 == max(map(len, windows))
    means = [
        row[: len(window)].mean()
        for row, window in zip(instrument.heldout_table, windows, strict=True)
    ]
    weighted = np.average(means, weights=[len(window) for window in windows])
    assert weighted == pytest.approx(instrument.metadata.result.mean_kl)


def test_short_heldout_window_is_padded_with_its_second_half():
    assert build_heldout_table([np.array([9, 7, 2, 3])], 7).tolist() == [[9, 7, 2, 3, 2, 3, 2]]


def test_percentile_is_none_for_nan_phi_or_empty_table():
    spans = [WindowSpan(start=0, scored_start=0, end=2)]
    assert compute_percentile(np.nan, spans, np.ones((3, 7))) is None
    assert compute_percentile(1.0, spans, build_heldout_table([], 7)) is None


def test_flagged_layer_requires_allow_flagged_and_reports_its_verdict(instrument, score):
    verdict = instrument.metadata.result.verdict
    with pytest.raises(InputError, match=f"is {verdict}.*allow_flagged"):
        instrument.score("one")
    assert score("one")[0].verdict == verdict != "usable"


def test_infinite_iterator_is_scored_lazily(instrument):
    texts = (f"text number {index} " * 20 for index in count())
    assert len(list(islice(instrument.stream(texts, allow_flagged=True), 3))) == 3


def test_saved_instrument_loads_only_with_matching_weights_and_format(
    instrument, score, tokenizer, tmp_path
):
    instrument.save(tmp_path)
    assert Instrument.load(tmp_path, device="cpu").score("one", allow_flagged=True) == score("one")
    Instrument.load(tmp_path, tiny.save_model(tmp_path / "moved", tokenizer))
    with pytest.raises(InputError, match="differ"):
        Instrument.load(tmp_path, tiny.save_model(tmp_path / "other", tokenizer, seed=1))
    metadata_path = tmp_path / "instrument.json"
    metadata_path.write_text(
        json.dumps(json.loads(metadata_path.read_text()) | {"format_version": 99})
    )
    with pytest.raises(InputError, match="format 99"):
        Instrument.load(tmp_path)


def test_from_files_loads_the_model_in_the_stored_provenance(instrument, score, model):
    files, load_model = instrument.serialize_files(), Mock(return_value=model)
    loaded = Instrument.from_files(files.__getitem__, load_model)
    load_model.assert_called_once_with(model.info)
    assert loaded.score("one", allow_flagged=True) == score("one")
    with pytest.raises(InputError, match=r"layer\.safetensors is corrupt"):
        Instrument.from_files((files | {"layer.safetensors": b"invalid"}).__getitem__, load_model)


def test_load_names_a_missing_file(instrument, tmp_path):
    instrument.save(tmp_path)
    (tmp_path / "layer.safetensors").unlink()
    with pytest.raises(InputError, match=r"not an instrument directory.*layer\.safetensors"):
        Instrument.load(tmp_path)


def test_build_scorer_rejects_duplicate_layers(instrument):
    with pytest.raises(InputError, match=r"contexts=\[32\], layers=\[1, 1\]"):
        build_scorer([instrument, instrument], allow_flagged=True)


@pytest.mark.parametrize(
    ("prompt_length", "text_length", "expected"),
    [(0, 90, 0), (27, 4, 0), (28, 4, 1), (100, 90, 85)],
)
def test_unseen_prompt_tokens_counts_tokens_that_do_not_affect_the_score(
    score, prompt_length, text_length, expected
):
    def score_with_changed_prefix(token_count):
        prompt = " the" * token_count + " of" * (prompt_length - token_count)
        return score({"prompt": prompt, "text": " of" * text_length})[0]

    result = score_with_changed_prefix(0)
    assert result.unseen_prompt_tokens == expected
    assert score_with_changed_prefix(expected) == result
    if prompt_length:
        assert score_with_changed_prefix(expected + 1).loss != result.loss


def inject_out_of_memory(monkeypatch, model, max_row_count):
    """Fail each forward pass of more than `max_row_count` rows. Returns the attempted counts."""
    row_counts, compute_features = [], model.hooked_model.compute_final_hidden_states

    def compute_or_fail(ids, **options):
        row_counts.append(len(ids))
        if len(ids) > max_row_count:
            raise torch.OutOfMemoryError("injected")
        return compute_features(ids, **options)

    monkeypatch.setattr(model.hooked_model, "compute_final_hidden_states", compute_or_fail)
    return row_counts


def test_out_of_memory_reduces_the_size_of_all_later_batches(score, model, monkeypatch):
    texts = tiny.make_documents(12)
    expected = [token.phi for result in score(texts) for token in result.tokens]
    monkeypatch.setattr("phi_core.instruments.scoring.GROUP_TOKENS", 400)
    row_counts = inject_out_of_memory(monkeypatch, model, max_row_count=5)
    actual = [token.phi for result in score(texts) for token in result.tokens]
    assert actual == pytest.approx(expected, rel=1e-4)
    assert row_counts[:2] == [16, 8] and set(row_counts[2:]) == {4}


def test_out_of_memory_on_a_single_window_is_raised(score, model, monkeypatch):
    row_counts = inject_out_of_memory(monkeypatch, model, max_row_count=0)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory in scoring"):
        score("one")
    assert row_counts == [16, 8, 4, 2, 1]


def test_error_names_a_token_outside_the_embedding(tmp_path, corpus):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    directory = tiny.save_model(tmp_path, tokenizer)
    instrument = phi_core.sweep(directory, corpus, layers=[1], **tiny.SWEEP).instrument(1)
    with pytest.raises(InputError, match=rf"'<extra>' has the id {tiny.VOCAB_SIZE}"):
        instrument.score(["one", "one <extra>"], allow_flagged=True)
    with_token = phi_core.Corpus.from_texts(f"{text} <extra>" for text in tiny.make_documents())
    with pytest.raises(InputError, match="'<extra>'"):
        phi_core.sweep(directory, with_token, **tiny.SWEEP)
