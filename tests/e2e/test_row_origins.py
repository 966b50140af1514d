"""Every result can be joined to its input row, and skipped rows are reported."""

import csv
import io
import json

import pytest

import phi_core
from phi_core.errors import InputError
from phi_core.models.generation.generator import Completion, TextGenerator
from tests.support import tiny

EMPTY_ROW_INDICES = (2, 5)
TEXT_ROW_INDICES = [index for index in range(26) if index not in EMPTY_ROW_INDICES]
FLAGGED_LAYER = {"layer": 1, "allow_flagged": True}


@pytest.fixture
def labelled_file(tmp_path):
    """A CSV file with two empty rows, whose `id` column is the expected `row_index`."""
    indexed_texts = zip(TEXT_ROW_INDICES, tiny.make_documents(24), strict=True)
    lines = [
        f"{text},{row_index},{text_index // 2},{text_index % 2},user_value"
        for text_index, (row_index, text) in enumerate(indexed_texts)
    ]
    for index in EMPTY_ROW_INDICES:
        lines.insert(index, ",,,,")
    path = tmp_path / "labelled.csv"
    path.write_text("\n".join(["text,id,group,correct,row_index", *lines]))
    return path


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "inputs" / "nested").mkdir(parents=True)
    (tmp_path / "inputs" / "a.jsonl").write_text('"one"\n\n{"text": ""}\n"two"\n')
    (tmp_path / "inputs" / "nested" / "b.txt").write_text("three")
    return tmp_path / "inputs"


def read_csv_export(client, job):
    return list(csv.DictReader(io.StringIO(client.export(job, "csv").decode("utf-8-sig"))))


def get_origins(results):
    return [(result.source_file, result.row_index) for result in results]


def test_in_process_scores_include_source_file_and_row_index(instrument, input_directory):
    with pytest.warns(UserWarning, match=r"Skipped 2 rows .*a.jsonl, line 2 \(row_index 1\)"):
        results = instrument.score(phi_core.read_texts(input_directory), allow_flagged=True)
    assert get_origins(results) == [("a.jsonl", 0), ("a.jsonl", 3), ("nested/b.txt", 0)]
    results = instrument.score(["one", {"text": "two", "row_index": 9}], allow_flagged=True)
    assert get_origins(results) == [(None, 0), (None, 1)] and results[1].input_row_index == 9


def test_cli_prints_row_origins_and_skipped_rows(service, completed_sweep, input_directory):
    process = service.run(
        "score", completed_sweep.id, input_directory, "--layer", 1, "--allow-flagged"
    )
    assert [line.split()[:2] for line in process.stdout.splitlines()[1:]] == [
        ["source_file", "row_index"],
        ["a.jsonl", "0"],
        ["a.jsonl", "3"],
        ["nested/b.txt", "0"],
    ]
    assert "a.jsonl, line 3 (row_index 2)" in process.stderr


@pytest.mark.parametrize("job_type", ["scoring", "difficulty", "selection", "probe"])
def test_csv_export_includes_row_origins_of_uploaded_file(
    service, client, completed_sweep, long_model_directory, labelled_file, job_type
):
    route, options = {
        "scoring": ("scorings", {}),
        "difficulty": ("studies", {"kind": "difficulty", "label": "id"}),
        "selection": ("studies", {"kind": "selection"}),
        "probe": ("probes", {"model": str(long_model_directory), "label": "correct"}),
    }[job_type]
    if job_type != "probe":
        options |= {"sweep": completed_sweep.id, **FLAGGED_LAYER}
    with service.make_http_client() as http, labelled_file.open("rb") as file:
        upload = http.post("/v1/texts", files={"file": file}).json()
        job_id = http.post(f"/v1/{route}", json=options | {"texts": upload["texts"]}).json()["id"]
    rows = read_csv_export(client, client.wait(client.job(job_id)))
    assert [row["row_index"] for row in rows] == [row["id"] for row in rows]
    assert [int(row["row_index"]) for row in rows] == TEXT_ROW_INDICES
    assert {(row["source_file"], row["input_row_index"]) for row in rows} == {
        ("labelled.csv", "user_value")
    }
    assert tuple(row["row_index"] for row in upload["skipped_rows"]) == EMPTY_ROW_INDICES


def test_label_error_includes_file_and_line(instrument, labelled_file):
    labelled_file.write_text(labelled_file.read_text().replace(",10,4,", ",hard,4,"))
    with pytest.warns(UserWarning, match="Skipped 2 rows"):
        texts = list(phi_core.read_texts(labelled_file))
    with pytest.raises(InputError, match=r"labelled.csv, line 12 \(row_index 10\): 'id' is 'hard'"):
        phi_core.difficulty_study(instrument, texts, label="id", allow_flagged=True)


def test_sampled_answers_have_row_origin_of_their_prompt(instrument, tmp_path, monkeypatch):
    answers = [[Completion(" 1", False), Completion(" it is 2", False)]]
    # A random model would never generate a correct answer.
    monkeypatch.setattr(TextGenerator, "generate", lambda *_: answers)
    prompt_lines = [
        json.dumps({"prompt": f"{number} / {number} =", "text": "1"}) for number in range(1, 11)
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(["", *prompt_lines]))
    texts = phi_core.read_texts(tmp_path / "prompts.jsonl")
    with pytest.warns(UserWarning, match="Skipped 1 row"):
        rows = phi_core.selection_study(instrument, texts, samples=2, allow_flagged=True).rows
    expected = [("prompts.jsonl", index) for index in range(1, 11) for _ in range(2)]
    assert [(row["source_file"], row["row_index"]) for row in rows] == expected


def test_texts_and_results_stored_without_origins_keep_their_input_fields(
    service, client, completed_sweep
):
    input_fields = {"row_index": "seven", "source_file": 3}
    request = {
        "sweep": completed_sweep.id,
        "texts": [{"text": "one", **input_fields}],
        **FLAGGED_LAYER,
    }
    with service.make_http_client() as http:
        job_id = http.post("/v1/scorings", json=request).json()["id"]
    [current_result] = client.wait(client.job(job_id)).results
    job_directory = service.home / "artifacts" / "jobs" / job_id
    assert json.loads((job_directory / "texts.jsonl").read_text()) == request["texts"][0]
    assert get_origins([current_result]) == [(None, 0)]
    assert current_result.model_extra == {"input_row_index": "seven", "input_source_file": 3}

    added_fields = {"row_index": None, "source_file": None, "unseen_prompt_tokens": None}
    stored_result = (
        current_result.model_dump(exclude={*added_fields, *current_result.model_extra})
        | input_fields
    )
    [results_path] = job_directory.glob("*/results.jsonl")
    results_path.write_text(json.dumps(stored_result, separators=(",", ":")) + "\n")
    assert client.job(job_id).results == [current_result.model_copy(update=added_fields)]
