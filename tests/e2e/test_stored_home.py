"""A home directory that version 0.1.0 wrote, with unfinished sweeps, loads and resumes.

`home-0001-responses.json` contains that version's API response for each resource.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from phi_core import Corpus, Instrument
from phi_core.data.windows import draw_windows
from phi_core.models.loading import ModelLoader
from tests.support.servers import Service

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_HOME = STORED_DIRECTORY / "home-0001"
RESPONSES = json.loads((STORED_DIRECTORY / "home-0001-responses.json").read_text())
INTERRUPTED_SWEEP_ID = "11c380903599"
"""Layer 0 is finished. Layer 1 has a checkpoint from step 45 of 120 of fine-tuning."""
UNSTARTED_SWEEP_ID = "374d0740b5f3"
"""Prepared, with both layers queued."""
SCORING_ID = "765fa892c406"
SWEEP_CORPUS_ID = "7ce9db3960bbd1137a3578afa494ed21"
WEIGHTED_CORPUS_ID = "b98f1fbe4f5b13714404619a91fbf4b9"
SCORED_TEXTS = [
    {"text": "one two three", "topic": "counting"},
    {"prompt": "Document 7 says", "text": " that 7 times 7 is 49."},
]
VOLATILE_FIELDS = {"waiting", "seconds_left"}


def select_stored_fields(actual, stored):
    """Return `actual` without the fields that `stored` lacks, recursively."""
    if isinstance(stored, dict) and isinstance(actual, dict):
        return {key: select_stored_fields(actual[key], stored[key]) for key in stored}
    if isinstance(stored, list) and isinstance(actual, list):
        return [select_stored_fields(*pair) for pair in zip(actual, stored, strict=True)]
    return actual


def assert_matches_stored(resource, stored):
    expected = {key: value for key, value in stored.items() if key not in VOLATILE_FIELDS}
    assert select_stored_fields(resource, expected) == expected


def assert_scores_match_stored(results):
    stored_results = RESPONSES[f"scorings/{SCORING_ID}"]["results"]
    for result, stored in zip(results, stored_results, strict=True):
        for field in ("phi", "loss", "n_tokens", "percentile"):
            assert getattr(result, field) == pytest.approx(stored[field], rel=1e-3)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return shutil.copytree(STORED_HOME, tmp_path_factory.mktemp("stored") / "home")


@pytest.fixture(scope="module")
def checkpoint_curve(home):
    """The curve in the copy's checkpoint, marked with a value that retraining cannot reproduce."""
    path = home / f"artifacts/jobs/{INTERRUPTED_SWEEP_ID}/checkpoints/layer-1/seed-0"
    tensors = load(path.read_bytes())
    phase_index, step, curve = json.loads(tensors["place"].tobytes())
    assert (phase_index, step, len(curve)) == (1, 45, 3)
    curve[0]["mean_kl"] = 12.345
    tensors["place"] = np.frombuffer(json.dumps([phase_index, step, curve]).encode(), np.uint8)
    save_file(tensors, path)
    return curve


@pytest.fixture(scope="module")
def stored_service(home, checkpoint_curve):
    with Service(home, model_dirs=STORED_DIRECTORY) as service:
        service.serve(workers=0)
        yield service


@pytest.fixture(scope="module")
def initial_responses(stored_service):
    """The API response for each resource before a worker starts."""
    with stored_service.make_http_client() as http:
        return {path: http.get(f"/v1/{path}").raise_for_status().json() for path in RESPONSES}


@pytest.fixture(scope="module")
def resumed_client(stored_service, initial_responses):
    stored_service.start("worker", "--device", "cpu")
    with stored_service.make_client() as client:
        yield client


@pytest.mark.parametrize("path", RESPONSES)
def test_resource_matches_stored_response(initial_responses, path):
    assert_matches_stored(initial_responses[path], RESPONSES[path])


def test_stored_jobs_are_listed_and_exported(stored_service):
    with stored_service.make_client() as client:
        assert [sweep.id for sweep in client.sweeps()] == [UNSTARTED_SWEEP_ID, INTERRUPTED_SWEEP_ID]
        assert any(
            (bands.latest_sweep, bands.layers[0].verdict) == (INTERRUPTED_SWEEP_ID, "usable")
            for bands in client.bands("tiny-model")
        )
        exported = client.export(client.job(SCORING_ID), "csv").decode()
    for result in RESPONSES[f"scorings/{SCORING_ID}"]["results"]:
        assert repr(result["phi"]) in exported


def test_interrupted_layer_resumes_from_checkpoint(resumed_client, checkpoint_curve):
    sweep = resumed_client.wait(resumed_client.get(INTERRUPTED_SWEEP_ID))

    assert sweep.status == "succeeded", sweep.error
    finished_layer, resumed_layer = sweep.model_dump(mode="json")["layers"]
    assert_matches_stored(finished_layer, RESPONSES[f"sweeps/{INTERRUPTED_SWEEP_ID}"]["layers"][0])
    curve = resumed_layer["curve"]
    assert select_stored_fields(curve[:3], checkpoint_curve) == checkpoint_curve
    assert [point["step"] for point in curve[3:7]] == [60, 80, 100, 120]
    assert curve[-1]["objective"] < checkpoint_curve[-1]["objective"]


def test_queued_layers_are_trained(resumed_client):
    sweep = resumed_client.wait(resumed_client.get(UNSTARTED_SWEEP_ID))
    assert sweep.status == "succeeded", sweep.error
    assert [(layer.layer, layer.curve[-1].step) for layer in sweep.layers] == [(0, 4), (1, 4)]
    assert sweep.baseline_loss == RESPONSES[f"sweeps/{UNSTARTED_SWEEP_ID}"]["baseline_loss"]


def test_stored_instrument_reproduces_stored_scores(resumed_client, tmp_path):
    assert_scores_match_stored(resumed_client.score(INTERRUPTED_SWEEP_ID, SCORED_TEXTS, layer=0))
    resumed_client.download_instrument(INTERRUPTED_SWEEP_ID, 0, tmp_path)
    instrument = Instrument.load(tmp_path, STORED_DIRECTORY / "tiny-model", device="cpu")
    assert_scores_match_stored(instrument.score(SCORED_TEXTS))


def test_stored_corpus_contains_original_documents():
    corpus = Corpus(STORED_HOME / f"artifacts/corpora/{SWEEP_CORPUS_ID}.parquet")
    expected = [
        f"Document {number} says that {number} times {number} is {number * number}."
        for number in range(150)
    ]
    assert [document.text for _, document in corpus] == expected


def test_stored_weighted_corpus_continues_after_small_file_is_exhausted():
    corpus = Corpus(STORED_HOME / f"artifacts/corpora/{WEIGHTED_CORPUS_ID}.parquet")
    tokenizer = ModelLoader("cpu").load(str(STORED_DIRECTORY / "tiny-model")).tokenizer
    training_windows, heldout_windows = draw_windows(corpus, tokenizer, 32, 30_000, 64)
    assert 30_000 <= sum(map(len, training_windows)) < 30_032
    assert len(heldout_windows) == 64
