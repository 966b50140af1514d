"""Files whose format, header or quoting has to be determined from their content."""

import csv
import io
import json

import pytest

from phi_core.data.corpus.records import ReadOptions, read_records
from phi_core.errors import InputError
from phi_core.schemas.columns import standardize_record

TEXTS = ["The café opens, at nine.", 'A "quoted" word', "Two\nlines"]
ROWS = [{"id": str(index), "text": text, "level": "1"} for index, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def format_table(delimiter, rows=ROWS, **options):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def read_rows(name, content, text_column=None):
    records = read_records(name, io.BytesIO(content.encode()), ReadOptions(text_column))
    return [standardize_record(record, text_column) for _, record in records]


def read_row_texts(name, content, text_column=None):
    return [row and row["text"] for row in read_rows(name, content, text_column)]


EQUIVALENT_FILES = {
    "tabs.txt": format_table("\t"),
    "commas.txt": format_table(","),
    "titled.txt": "Spring survey\n\n" + format_table("\t"),
    "no-suffix": format_table(";"),
    "lines.txt": JSON_LINES,
    "lines.jsonl.1": JSON_LINES,
    "list.jsonl": json.dumps(ROWS, indent=2),
    "list.txt": json.dumps(ROWS, indent=2),
    "wrapped.data": json.dumps({"data": ROWS}),
    "tagged.json": json.dumps({"tags": ["tea"], "rows": ROWS}),
    "padded-title.csv": "Document,Spring survey,\nExported,2026-03-01,\n" + format_table(","),
    "short-title.csv": "Text\n" + format_table(";"),
    "short-title.tsv": "Content\tSpring survey\n\n" + format_table("\t"),
    "quoted.tsv": format_table("\t", quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_detected_format_gives_same_rows(name):
    assert read_rows(name, EQUIVALENT_FILES[name]) == ROWS


UNSTRUCTURED_TEXTS = {
    "prose.txt": "Text, content\nand form, together\nmake a book, always\n",
    "word.txt": "Text\nThe first line.\nThe second line.\n",
    "contents.txt": "Content\tPage\nOne\t3\nTwo\t9\n\n" + "It was a long, dark night.\n" * 9,
    "memo.txt": "Document\tMinutes\n\tThe first paragraph.\n\tThe second paragraph.\n",
    "play.txt": "HAMLET\tWords\nPOLONIUS\tWhat is the matter?\n",
    "dialogue.txt": '"Yes."\n"No."\n"Never closed\n',
    "footnotes.txt": "[1] A note.\n[2] Another note.\n",
    "example.md": '{"text": "a"}\n{"text": "b"}\n\nThese two lines\nare an example\nof a file.\n',
    "table.md": "| text | label |\n|---|---|\n| a | b |\n",
    "bare-table.md": "text|label\n---|---\na|b\n",
    "unpack.txt": "text,label = row\nbody,size = page\n",
    "unpack.py": "text,label = row\nbody,size = page\n",
    "names.py": "from html import (\n\ttext,\n\tbody,\n)\n",
    "literal.py": '{"text": name}\n{"text": other}\n',
    "style.css": "html,body\n{margin:0,0}\n",
    "notebook.ipynb": json.dumps({"cells": [{"source": ["x = 1"]}]}),
}


@pytest.mark.parametrize("name", UNSTRUCTURED_TEXTS)
def test_prose_and_source_code_are_one_document(name):
    assert read_rows(name, UNSTRUCTURED_TEXTS[name]) == [{"text": UNSTRUCTURED_TEXTS[name]}]


@pytest.mark.parametrize(
    ("value", "text_column", "expected"),
    [
        ({"content": "Tea.", "tags": ["tea", "drinks"]}, None, ["Tea."]),
        ({"Body": "Tea.", "authors": [{"name": "A"}]}, None, ["Tea."]),
        ({"article": "Tea.", "tags": ["tea"]}, "article", ["Tea."]),
        ({"article": "Tea.", "tags": ["tea"]}, "tags", ["tea"]),
        ({"body": "Tea.", "comments": [{"body": "Yes."}]}, "body", ["Tea."]),
        ({"name": "notes", "texts": ["a", "b"]}, None, ["a", "b"]),
        ({"quotes": ["a", "b"]}, None, ["a", "b"]),
    ],
)
def test_json_object_is_one_record_unless_it_wraps_record_list(value, text_column, expected):
    assert read_row_texts("a.json", json.dumps(value), text_column) == expected


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," she said.', "Plain.", "Last."],
        ['"Never closed', "Plain.", "Last."],
        ['"Wholly quoted."', 'A 15" screen.'],
        ['"Opens here', 'A "quoted" word.', 'closes here"'],
    ],
)
def test_unquoted_tsv_preserves_quotation_marks(texts):
    content = "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert read_row_texts("a.tsv", content) == texts


@pytest.mark.parametrize("texts", [['"Hello," she said.', "a\tb"], ["def f():\n\treturn 1"]])
def test_tsv_from_csv_writer_is_parsed_with_csv_quoting(texts):
    content = format_table("\t", [{"id": "1", "text": text} for text in texts])
    assert read_row_texts("a.tsv", content) == texts


MERGED_ROWS = '"Opens here\t1\nPlain.\t0\nand is 15"\t1\n'


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.tsv", "text\tlabel\n" + MERGED_ROWS, "line 2: .* closes on line 4.*CSV or JSON Lines"),
        (
            "a.tsv",
            "text\tlabel\n" + f"{'word ' * 200}\t1\n" * 1100 + MERGED_ROWS,
            "line 1102: .* closes on line 1104",
        ),
        ("a.csv", "Document,Survey\nid,text\n1,a\n", "line 1 or line 2.*`text_column`"),
        ("a.csv", "Document,Survey,\nid,answer,level\n1,a,2\n", r"\['id', 'answer', 'level'\]"),
        ("a.csv", "question,type\nWhy?,text\nHow?,image\n", r"\['question', 'type'\]"),
        ("a.json", '{"article": "Tea.", "tags": ["tea"]}', r"\['article', 'tags'\].*text_column"),
        ("a.json", '{"body": "a", "replies": [{"body": "b"}]}', "'body' and the list 'replies'"),
        ("a.json", '{"turns": [{"role": "user", "content": "Hi"}]}', r"\['turns'\].*text_column"),
        ("a.txt", '{"question": "a"}\n{"question": "b"}\n', r"\['question'\].*text_column"),
        ("a.txt", JSON_LINES + '{"text": \n', "line 4.*not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_ambiguous_file_error_gives_cause(name, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_rows(name, content)


def test_fix_suggested_by_error_resolves_ambiguity():
    assert read_row_texts("a.csv", "Document,Survey\nid,text\n1,a\n", "text") == ["a"]
    assert read_row_texts("a.tsv", '"text"\t"label"\n' + MERGED_ROWS) == [
        "Opens here\t1\nPlain.\t0\nand is 15"
    ]


def test_cell_equal_to_text_column_name_is_not_header():
    assert read_row_texts("a.csv", "id,content,type\n1,Hello,text\n") == ["Hello"]
    assert read_row_texts("a.csv", "text,type\nHello,document\n") == ["Hello"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "id\ttext\n1\ta\n\n3\t\n4\tb\n"), ("a.txt", '{"text":"a"}\n\n{}\n{"text":"b"}\n')],
)
def test_empty_rows_keep_their_index(name, content):
    assert read_row_texts(name, content) == ["a", None, None, "b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "2+2=", "completion": " 4"}\n'),
        ("a.csv", "Prompt,Completion\n2+2=, 4\n"),
    ],
)
def test_completion_is_text_column_when_prompt_is_present(name, content):
    assert read_rows(name, content) == [{"prompt": "2+2=", "text": " 4"}]


def test_conversational_prompt_and_completion_merge_into_one_chat():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert standardize_record({"prompt": turns[:1], "completion": turns[1:]}, None) == {
        "messages": turns
    }
