"""Tables, mappings and labels as the texts of a job, and prompts in a corpus."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import phi_core
from phi_core.errors import InputError
from phi_core.schemas.probe_specs import read_classes_and_groups
from phi_core.schemas.study_specs import find_mixed_groups
from phi_core.schemas.texts import validate_text
from tests.support import tiny

ROWS = [
    {"prompt": "2 + 2 =", "text": " four", "level": 1.5, "tags": ["a", "b"]},
    {"prompt": None, "text": "one two", "level": None, "tags": ["c"]},
]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
TABLE_BUILDERS = {
    "DataFrame": lambda: pd.DataFrame(ROWS, index=[7, 3]),
    "nullable DataFrame": lambda: pd.DataFrame(ROWS).convert_dtypes(),
    "DataFrame of arrays": lambda: pa.table(COLUMNS).to_pandas(),
    "Series of records": lambda: pd.Series(ROWS),
    "dict of lists": lambda: COLUMNS,
    "dict of Series": lambda: dict(pd.DataFrame(ROWS)),
    "Arrow table": lambda: pa.table(COLUMNS),
    "Dataset": lambda: datasets.Dataset.from_list(ROWS),
    "pandas Dataset": lambda: datasets.Dataset.from_list(ROWS).with_format("pandas"),
    "IterableDataset": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
}


@pytest.fixture(scope="module")
def score_texts(instrument):
    return lambda texts: list(instrument.stream(texts, allow_flagged=True))


@pytest.mark.parametrize("table_type", TABLE_BUILDERS)
def test_table_scores_equal_row_list_scores(score_texts, table_type):
    assert score_texts(TABLE_BUILDERS[table_type]()) == score_texts(ROWS)


def test_single_text_or_column_is_scored_as_list(score_texts):
    assert score_texts("one two") == score_texts(["one two"])
    assert score_texts(ROWS[0]) == score_texts(ROWS[:1])
    expected = score_texts([{"messages": CHAT}])
    for chat in ({"messages": CHAT}, {"messages": [CHAT]}, pd.Series([CHAT])):
        assert score_texts(chat) == expected
    for make_column in (pd.Series, pa.array, np.array):
        assert score_texts(make_column(["one", "two"])) == score_texts(["one", "two"])


def test_empty_table_rows_warn_and_preserve_row_indices(score_texts):
    dates = pd.to_datetime(["2020-01-02", None, None, None])
    dataframe = pd.DataFrame({"Text": ["one", None, " ", "two"], "date": dates, 5: np.arange(4)})
    with pytest.warns(UserWarning, match="Skipped 2 rows with no text: row_index 1; row_index 2"):
        results = score_texts(dataframe)
    assert [(result.row_index, result.model_extra) for result in results] == [
        (0, {"date": "2020-01-02T00:00:00", "5": 0}),
        (3, {"date": None, "5": 3}),
    ]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (pd.DataFrame({"question": ["a"]}), "question.*call the column `text`"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "same name"),
        (pd.DataFrame({"text": ["a", 5]}), "row_index 1: 'text' has type int"),
        (pd.DataFrame({"text": ["a"], "image": [b"\xff"]}), "row_index 0: .*(?i:utf-8)"),
        (pd.Series({"prompt": "a", "text": "b"}), "one row of a DataFrame"),
        ({"text": ["a", "b"], "level": [1]}, "equal lengths"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "Pass one split"),
        (Path("texts.csv"), "read_texts"),
        (["a", ""], "row_index 1: `text` is missing or empty"),
    ],
)
def test_invalid_texts_error_gives_cause(score_texts, texts, cause):
    with pytest.raises(InputError, match=cause):
        score_texts(texts)


def test_studies_and_probes_accept_dataframe(instrument, long_model_directory):
    rows = [
        {"text": text, "level": index % 3, "group": index // 2, "correct": index % 2 == 0}
        for index, text in enumerate(tiny.make_documents(24))
    ]
    for run_job in (
        lambda texts: phi_core.difficulty_study(instrument, texts, allow_flagged=True),
        lambda texts: phi_core.selection_study(instrument, texts, allow_flagged=True),
        lambda texts: phi_core.probe(long_model_directory, texts, label="correct"),
    ):
        assert run_job(pd.DataFrame(rows)).rows == run_job(rows).rows


def test_client_accepts_dataframe_and_single_mapping(client, completed_sweep):
    def score_remotely(texts):
        return client.score(completed_sweep.id, texts, layer=1, allow_flagged=True)

    expected = score_remotely(ROWS)
    assert score_remotely(pd.DataFrame(ROWS)) == expected
    assert score_remotely(ROWS[0]) == expected[:1]


def test_client_does_not_import_pandas_or_datasets():
    code = (
        "import sys, phisweep.client, phi_core.schemas.texts;"
        "assert len(list(phi_core.schemas.texts.iterate_texts({'text': ['a', 'b']}))) == 2;"
        "assert not {'pandas', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_labels_that_differ_in_case_or_padding_are_one_class():
    spellings = ["pets", "Café", " Pets ", "CAFE\N{COMBINING ACUTE ACCENT}", 1, 1.0]
    texts = [
        validate_text(
            {"text": text, "label": spellings[index % 6], "group": f"{'gG'[index % 2]}{index // 2}"}
        )
        for index, text in enumerate(tiny.make_documents(36))
    ]
    classes, groups = read_classes_and_groups(texts, "label")
    assert classes == ["pets", "Café", "pets", "Café", "1", "1"] * 6
    assert groups == [f"g{index // 2}" for index in range(36)]


def test_selection_groups_merge_across_case_unless_their_prompts_differ():
    rows = [(f"{letter}{number}", f"Question {number}") for number in range(10) for letter in "qQ"]
    rows += [("aB", "First"), ("aB", "First"), ("Ab", "Second"), ("Ab", "Second")]
    texts = [
        validate_text({"prompt": prompt, "text": "a", "group": group, "correct": f"{index % 2}.0"})
        for index, (group, prompt) in enumerate(rows)
    ]
    groups, correct = find_mixed_groups(texts)
    assert groups == [[index, index + 1] for index in range(0, 24, 2)]
    assert correct == [False, True] * 12


@pytest.mark.parametrize(
    ("record", "text_column", "expected"),
    [
        ({"prompt": "2+2=", "text": " 4"}, None, "2+2= 4"),
        ({"Prompt": "2+2=", "completion": " 4"}, "completion", "2+2= 4"),
        ({"prompt": "Why?", "completion": CHAT[1:]}, "completion", CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "completion", CHAT),
        ({"prompt": CHAT[:1], "text": "So."}, None, CHAT),
        ({"prompt": "Why?", "messages": CHAT}, None, CHAT),
        ({"prompt": CHAT[:1], "messages": CHAT}, None, CHAT),
    ],
)
def test_corpus_document_contains_prompt_once(tmp_path, record, text_column, expected):
    path = tmp_path / "records.jsonl"
    path.write_text(json.dumps(record))
    [(_, document)] = phi_core.read_corpus(path, text_column=text_column)
    assert (json.loads(document.text) if document.is_chat else document.text) == expected
