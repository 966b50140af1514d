"""Files that released versions stored. The database's samples are opened in tests/store."""

import json
from pathlib import Path

import pytest

from phi_core import Corpus, Instrument

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize(
    ("version", "phi", "percentile"), [(1, 2.8853, None), (2, 2.6919, 71.875), (3, 2.6919, 71.875)]
)
def test_stored_instrument_scores_the_same_after_save_and_load(version, phi, percentile, tmp_path):
    model = SAMPLE_DIRECTORY / "tiny-model"
    stored = Instrument.load(SAMPLE_DIRECTORY / f"instrument-{version}", model, device="cpu")
    stored.save(tmp_path)
    for instrument in (stored, Instrument.load(tmp_path, model, "cpu")):
        [result] = instrument.score("one two three", allow_flagged=True)
        assert (result.phi, result.percentile) == pytest.approx((phi, percentile), abs=1e-3)
    metadata = json.loads((tmp_path / "instrument.json").read_text())
    assert metadata["format_version"] == 3 and "heldout_phi" not in metadata


def test_format_1_corpus_keeps_its_documents_and_id():
    corpus = Corpus(SAMPLE_DIRECTORY / "corpus-1.parquet")
    texts = [document.text for _, document in corpus]
    assert texts[12] == "Document 12 says that 12 times 12 is 144." and len(texts) == 150
    assert Corpus.from_texts(texts).info.id == corpus.info.id
