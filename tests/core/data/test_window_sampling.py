"""The token count and the source proportions of the windows from `draw_windows`."""

import hashlib
import json
import random
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from phi_core import Corpus, read_corpus
from phi_core.data.corpus.stored import Document, Source
from phi_core.data.tokenizer import TextTokenizer
from phi_core.data.windows import draw_windows
from phi_core.errors import InputError


class WordTokenizer:
    """One token for each word: the code point of its first letter, then the word's number."""

    def encode_documents(self, documents):
        return [
            [ord(word[0]) * 10**12 + int(word[1:]) for word in document.text.split()]
            for document in documents
        ]


def generate_text(letter, word_count, word_length=4, seed=0):
    """Return words that start with `letter`, which identifies their source after tokenisation."""
    rng, digit_count = random.Random(f"{letter}{seed}"), word_length - 1
    return " ".join(
        f"{letter}{rng.randrange(10**digit_count):0{digit_count}}" for _ in range(word_count)
    )


def make_source(letter, word_count, weight=None, word_length=4):
    return Source(letter, [Document(generate_text(letter, word_count, word_length))], weight)


def count_tokens(windows):
    return sum(map(len, windows))


def compute_token_fraction(windows, letter):
    matching_windows = [window for window in windows if window[0] // 10**12 == ord(letter)]
    return count_tokens(matching_windows) / count_tokens(windows)


def write_files(directory, texts):
    directory.mkdir()
    for name, text in texts.items():
        (directory / name).write_text(text)
    return directory


def test_small_file_in_weighted_directory_does_not_reduce_train_tokens(tmp_path):
    note = json.dumps({"text": generate_text("a", 10), "license": "public domain " * 40})
    books = {f"{seed}.txt": generate_text("a", 20_000, seed=seed) for seed in (1, 2)}
    directory = write_files(tmp_path / "books", books | {"note.json": note})
    (tmp_path / "other.txt").write_text(generate_text("b", 20_000))
    corpus = read_corpus(directory, tmp_path / "other.txt", weights=[3, 1])

    train, heldout = draw_windows(corpus, WordTokenizer(), 32, 30_000, 64)

    assert 30_000 <= count_tokens(train) < 30_032 and len(heldout) == 64
    assert compute_token_fraction(train, "a") == pytest.approx(0.75, abs=0.01)


def test_directory_of_small_files_keeps_total_weight(tmp_path):
    notes = {f"{seed}.txt": generate_text("a", 25, seed=seed) for seed in range(3000)}
    directory = write_files(tmp_path / "notes", notes)
    (tmp_path / "book.txt").write_text(generate_text("b", 100_000))
    corpus = read_corpus(directory, tmp_path / "book.txt", weights=[1, 1])

    train, heldout = draw_windows(corpus, WordTokenizer(), 32, 20_000, 128)

    assert count_tokens(train) >= 20_000
    assert compute_token_fraction(train, "a") == pytest.approx(0.5, abs=0.05)
    assert compute_token_fraction(heldout, "a") == pytest.approx(0.5, abs=0.1)


def test_group_weight_is_divided_by_character_count():
    corpus = Corpus.from_sources(
        [
            Source("long", [Document("x" * 30)], 8, group=0),
            Source("short", [Document("y" * 10)], 8, group=0),
            Source("empty", [], 8, group=0),
            Source("other", [Document("z" * 7)], 0.1, group=1),
        ]
    )
    assert [source.weight for source in corpus.info.sources] == [6, 2, 0, 0.1]


@pytest.mark.parametrize("weight", [4, 1e12])
def test_shortfall_of_exhausted_source_is_divided_by_weight(weight):
    corpus = Corpus.from_sources(
        [
            make_source("a", 3_000, weight),
            make_source("b", 100_000, 3),
            make_source("c", 100_000, 1),
        ]
    )
    train, heldout = draw_windows(corpus, WordTokenizer(), 32, 30_000, 64)

    assert 30_000 <= count_tokens(train) < 30_032 and len(heldout) == 64
    assert len(set(map(tuple, train))) == len(train)
    fractions = {letter: compute_token_fraction(train, letter) for letter in "abc"}
    assert 0.07 < fractions["a"] <= 0.1
    assert fractions["b"] / fractions["c"] == pytest.approx(3, rel=0.02)
    assert compute_token_fraction(train[:200], "a") == pytest.approx(fractions["a"], abs=0.02)


def test_weights_apply_to_tokens_not_characters():
    corpus = Corpus.from_sources(
        [make_source("a", 50_000, 1, word_length=12), make_source("b", 100_000, 1, word_length=3)]
    )
    train, _ = draw_windows(corpus, WordTokenizer(), 32, 20_000, 64)
    assert count_tokens(train) >= 20_000
    assert compute_token_fraction(train, "a") == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("word_length", "context", "train_tokens"),
    [
        pytest.param(4, 256, 2_500, id="few-windows"),
        pytest.param(12, 32, 20_000, id="few-tokens"),
    ],
)
def test_sample_grows_until_it_fills_budget(word_length, context, train_tokens):
    corpus = Corpus.from_sources([make_source("a", 100_000, word_length=word_length)])
    train, heldout = draw_windows(corpus, WordTokenizer(), context, train_tokens, 32)
    assert train_tokens <= count_tokens(train) < train_tokens + context and len(heldout) == 32


def test_too_small_corpus_error_gives_total_window_counts():
    corpus = Corpus.from_texts(generate_text("a", 200, 12, seed) for seed in range(60))
    with pytest.raises(InputError, match="39 training and 21 held-out windows"):
        draw_windows(corpus, WordTokenizer(), 256, 2_500, 32)


def test_unweighted_windows_match_hash_of_published_results():
    tokenizer = AutoTokenizer.from_pretrained(Path(__file__).parents[2] / "stored" / "tiny-model")
    corpus = Corpus.from_sources([make_source("a", 30_000), make_source("b", 10_000)])
    windows = draw_windows(corpus, TextTokenizer(tokenizer), 64, 10_000, 32)
    assert hashlib.sha256(json.dumps(windows).encode()).hexdigest()[:16] == "7185bcd9fbcca4c1"


def test_directory_weight_is_divided_by_characters_not_file_size(tmp_path):
    record = json.dumps({"text": "a" * 10, "metadata": "x" * 1000})
    directory = write_files(tmp_path / "books", {"a.json": record, "b.txt": "b" * 30})
    corpus = read_corpus(directory, weights=[8])
    assert [source.weight for source in corpus.info.sources] == [2, 6]
