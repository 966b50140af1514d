"""Reading corpora from files, splitting them, and batching their windows."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from phi_core import Corpus, read_corpus
from phi_core.data.batches import Batcher
from phi_core.data.corpus.readers import read_sources, read_texts
from phi_core.data.corpus.records import ReadOptions
from phi_core.data.corpus.split import sample_passages, split_passages
from phi_core.data.corpus.stored import Document, Source
from phi_core.data.windows import draw_windows
from phi_core.errors import InputError, TooLargeError
from tests.support import tiny

TEXTS = [
    "Plain words",
    'A comma, a "quote"; and\na line break',
    "007",
    "NA",
    "naïve 語\u2028x",
    "=1+1",
]
ROWS = [{"id": str(index), "text": text} for index, text in enumerate(TEXTS)]


def format_table(delimiter=",", header=("id", "text"), title="", line_ending="\n"):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(list(row.values())[-len(header) :] for row in ROWS)])
    return (title + buffer.getvalue()).replace("\n", line_ending).encode()


def build_parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), buffer)
    return buffer.getvalue()


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
BOM = b"\xef\xbb\xbf"
FILE_CONTENTS = {
    "clean.jsonl": JSON_LINES,
    "windows.JSONL": BOM + JSON_LINES.replace(b"\n", b"\r\n\r\n"),
    "padded.jsonl": JSON_LINES.replace(b'"text"', b'" Text "'),
    "lines.json": JSON_LINES,
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "clean.csv": format_table(),
    "excel.csv": BOM + format_table(";", line_ending="\r\n") + b";\r\n\r\n",
    "titled.csv": format_table(header=("ID", " TEXT "), title="Corpus export, June\n\n"),
    "spaced.csv": re.sub(rb"(?m)^(id|\d),", rb"\1, ", format_table()),
    "single.csv": format_table(";", header=("text",)),
    "clean.tsv": format_table("\t"),
    "clean.parquet": build_parquet(),
}


def write_file(directory, name, content):
    (directory / name).write_bytes(content)
    return directory / name


def get_document_texts(corpus):
    return [document.text for _, document in corpus]


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_every_format_gives_same_documents_and_corpus_id(name, is_gzipped, tmp_path):
    content = gzip.compress(FILE_CONTENTS[name]) if is_gzipped else FILE_CONTENTS[name]
    path = write_file(tmp_path, f"{name}.gz" if is_gzipped else name, content)
    corpus = read_corpus(path)
    assert get_document_texts(corpus) == [text.text for text in read_texts(path)] == TEXTS
    assert corpus.info.id == Corpus.from_texts(TEXTS).info.id


def test_directory_gives_one_document_per_text_file(tmp_path):
    (tmp_path / "inner").mkdir()
    for index, (text, suffix) in enumerate(zip(TEXTS, ["txt", "md", "py"] * 2, strict=True)):
        write_file(
            tmp_path, f"inner/{index}.{suffix}", BOM + f"\n{text}\n".replace("\n", "\r\n").encode()
        )
    write_file(tmp_path, ".DS_Store", b"\0\xff")
    assert get_document_texts(read_corpus(tmp_path)) == TEXTS
    assert read_corpus(tmp_path).info.id == read_corpus(*(tmp_path / "inner").iterdir()).info.id


def test_dataset_is_streamed_by_name_and_split(tmp_path):
    write_file(tmp_path, "validation.parquet", build_parquet())
    assert get_document_texts(read_corpus(f"hf:{tmp_path}@validation")) == TEXTS
    with pytest.raises(InputError, match="train"):
        read_corpus(f"hf:{tmp_path}")


def test_chat_documents_are_rendered_with_chat_template(tmp_path, model):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    jsonl_path = write_file(tmp_path, "a.jsonl", json.dumps({"messages": messages}).encode())
    cell = json.dumps(messages).replace('"', '""')
    csv_path = write_file(tmp_path, "a.csv", f'Messages\n"{cell}"'.encode())
    assert read_corpus(csv_path).info.id == read_corpus(jsonl_path).info.id
    [(_, chat)] = read_corpus(jsonl_path)
    assert model.tokenizer.encode_documents([chat]) == model.tokenizer.encode_texts(
        ["[user] Hi\n[assistant] Yes\n"]
    )


def test_empty_rows_are_counted(tmp_path):
    path = write_file(tmp_path, "a.jsonl", b'{"text":"a"}\n\n{"text":null}\n{"text":" "}\n')
    info = read_corpus(path).info
    assert (info.documents, info.skipped_empty, info.preview) == (1, 3, ["a"])


def test_text_column_and_encoding_options_are_applied(tmp_path):
    path = write_file(tmp_path, "a.csv", "text,Réponse\nno,café\n".encode("utf-16"))
    assert get_document_texts(read_corpus(path, text_column="réponse", encoding="utf-16")) == [
        "café"
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", r"a.txt, line 2, column 4: not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b" \n", "empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "a.jsonl, line 2.*not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"q": "b", "a": "c"}', r"line 2.*\['q', 'a'\]"),
        ("a.jsonl", b'{"text": "a", "TEXT": "b"}', "more than one column"),
        ("a.jsonl", b'{"id": "1", "text": "a"}\n{"id": "2"}', "line 2.*no column"),
        ("a.jsonl", b'{"text": 5}', "has type int"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1.*surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "content"),
        ("a.csv", b"question,answer\na,b\n", r"\['question', 'answer'\]"),
        ("a.csv", b"id,text\n1,a,b\n", "line 2: 3 cells"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "line 2.*quoted"),
        ("a.csv", b"text,text\na,b\n", "share a name"),
        ("a.txt.gz", gzip.compress(b"cut short " * 100)[:-9], "cannot be read"),
        ("a.parquet", b"not parquet", "cannot be read"),
        ("a.zip", b"not a zip", "zip"),
        ("a.xlsx", b"PK", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_error_gives_location_and_cause(name, content, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        read_corpus(write_file(tmp_path, name, content))


def test_decompression_stops_at_max_chars():
    options, compressed = ReadOptions(max_chars=1000), gzip.compress(b"line\n" * 1_000_000)
    with pytest.raises(TooLargeError, match="1,000"):
        Corpus.from_sources(read_sources([("a.txt.gz", io.BytesIO(compressed))], options))
    assert options.chars_read < 1010


def test_splits_share_no_document_or_duplicate():
    documents = [
        "\n".join(f"{index}: {line}" for line in tiny.make_documents(50, seed=index))
        for index in range(40)
    ]
    duplicates = [text.replace(" ", "\t") for text in documents]
    corpus = Corpus.from_sources(
        Source("source", map(Document, texts)) for texts in (documents, duplicates)
    )
    train_indices, heldout_indices = (
        {int(passage.document.text.split(":")[0]) for passage in split}
        for split in split_passages(sample_passages(corpus, 10**9), 0.2)
    )
    assert 6 <= len(heldout_indices) <= 10
    assert not train_indices & heldout_indices
    assert len(train_indices | heldout_indices) == 40


def build_two_source_corpus(document_counts, weights=(None, None)):
    """The first token of a window, `#` or `@`, identifies its source."""
    return Corpus.from_sources(
        Source(marker, [Document(f"{marker} {index:07}") for index in range(count)], weight)
        for marker, count, weight in zip("#@", document_counts, weights, strict=True)
    )


@pytest.mark.parametrize(("weights", "expected_fraction"), [((None, None), 0.75), ((1, 3), 0.25)])
def test_both_splits_mix_sources_by_size_or_weight(model, weights, expected_fraction):
    [[marker_id]] = model.tokenizer.encode_texts(["#"])
    corpus = build_two_source_corpus((3000, 1000), weights)
    for windows in draw_windows(corpus, model.tokenizer, 32, 3000, 64):
        fraction = sum(window[0] == marker_id for window in windows) / len(windows)
        assert fraction == pytest.approx(expected_fraction, abs=0.04)


def test_sample_of_large_corpus_has_requested_character_count():
    passages = sample_passages(build_two_source_corpus((30_000, 10_000)), 9_000)
    assert sum(len(passage.document.text) for passage in passages) == pytest.approx(9_000, rel=0.15)


def test_batcher_gives_one_row_per_window_with_low_padding():
    windows = [[7] * length for length in range(20, 256)] * 4
    batches = Batcher(512, 256, 0, "cpu")(windows)
    assert sorted(index for batch in batches for index in batch.window_indices) == list(
        range(len(windows))
    )
    token_count = sum(map(len, windows))
    assert sum(batch.mask.sum() for batch in batches) == token_count
    assert token_count > 0.85 * sum(batch.ids.numel() for batch in batches)


def test_long_context_gives_mostly_full_length_windows(model):
    corpus = Corpus.from_texts([" ".join(tiny.make_documents(6000))])
    train, _ = draw_windows(corpus, model.tokenizer, 2048, 10**6, 32)
    assert sum(len(window) == 2047 for window in train) > len(train) / 2
