"""The core library of phisweep, usable without the service: `sweep`, then `Instrument.score`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phi_core.data.corpus.readers import read_corpus as read_corpus
    from phi_core.data.corpus.readers import read_texts as read_texts
    from phi_core.data.corpus.stored import Corpus as Corpus
    from phi_core.instruments.instrument import Instrument as Instrument
    from phi_core.models.loading import LoadedModel as LoadedModel
    from phi_core.notebook import automata_study as automata_study
    from phi_core.notebook import probe as probe
    from phi_core.notebook import sweep as sweep
    from phi_core.studies.selection import selection_study as selection_study
    from phi_core.studies.text_studies import complexity_study as complexity_study
    from phi_core.studies.text_studies import difficulty_study as difficulty_study

_EXPORT_MODULES = {
    "Corpus": "data.corpus.stored",
    "Instrument": "instruments.instrument",
    "LoadedModel": "models.loading",
    "automata_study": "notebook",
    "complexity_study": "studies.text_studies",
    "difficulty_study": "studies.text_studies",
    "probe": "notebook",
    "read_corpus": "data.corpus.readers",
    "read_texts": "data.corpus.readers",
    "selection_study": "studies.selection",
    "sweep": "notebook",
}


def __getattr__(name: str) -> Any:
    # Exports are imported lazily, so that the API and the client never load torch.
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"phi_core.{_EXPORT_MODULES[name]}"), name)
