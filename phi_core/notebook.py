"""Run a sweep, a probe or the automata study in this process, without the service."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phi_core.data.corpus.builtin import build_builtin_corpus
from phi_core.data.corpus.readers import read_corpus
from phi_core.data.corpus.stored import Corpus
from phi_core.errors import InputError
from phi_core.instruments.instrument import Instrument
from phi_core.models.devices import choose_device
from phi_core.models.loading import LoadedModel, ModelLoader
from phi_core.progress import Monitor
from phi_core.schemas.probe_results import ProbeResult
from phi_core.schemas.probe_specs import ProbeSpec
from phi_core.schemas.study_results import AutomataResult
from phi_core.schemas.study_specs import AutomataSpec
from phi_core.schemas.sweep_results import LayerResult, SweepResult
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.schemas.texts import TextLike, iterate_texts
from phi_core.studies.automata import run_automata
from phi_core.sweeps.bands import select_next_layers, summarize_layers
from phi_core.sweeps.orchestration import train_layers
from phi_core.sweeps.runner import SweepRunner


@dataclass(frozen=True)
class LocalSweep:
    result: SweepResult
    instruments: dict[int, Instrument]

    def instrument(self, layer: int | None = None) -> Instrument:
        """The instrument of `layer`, by default the recommended one, or an `InputError`."""
        layer = self.result.recommended_layer if layer is None else layer
        if layer is None:
            errors = [
                f"Layer {each.layer} failed: {each.error}"
                for each in self.result.layers
                if each.error
            ]
            raise InputError(self.result.advice or f"No layer was trained. {errors[0]}")
        if layer not in self.instruments:
            raise InputError(
                f"Layer {layer} was not trained. The trained layers are {list(self.instruments)}."
            )
        return self.instruments[layer]


def _get_model_name(model: str | Path | LoadedModel) -> str:
    return model.info.name if isinstance(model, LoadedModel) else str(model)


def sweep(
    model: str | Path | LoadedModel,
    corpus: Corpus | str | Path | Sequence[str | Path] | None = None,
    *,
    device: str | None = None,
    on_layer: Callable[[LayerResult], None] = lambda _: None,
    **options: Any,
) -> LocalSweep:
    """Train a PHi layer at each candidate depth of `model`, and compute the verdicts.

    Args:
        model: A name on the Hub, a directory, or a loaded model.
        corpus: Files, directories or a `Corpus`. Default: the built-in corpus.
        device: "cpu", "cuda:N" or "spread". Default: CUDA if present.
        on_layer: Receives each layer's result as its group finishes.
        options: The fields of `SweepSpec`.

    Raises:
        InputError: If the model or the corpus cannot be used. A layer that fails to train does
            not raise: its result has the status "failed".
    """
    spec = SweepSpec(model=_get_model_name(model), **options)
    if corpus is None:
        corpus = build_builtin_corpus()
    elif not isinstance(corpus, Corpus):
        corpus = read_corpus(*([corpus] if isinstance(corpus, str | Path) else corpus))
    if not isinstance(model, LoadedModel):
        model = ModelLoader(device).load(spec.model, spec.revision, spec.precision)
    runner = SweepRunner(spec, model, corpus)
    prepared = runner.prepare()
    layers: list[LayerResult] = []
    instruments = {}
    while layer_indices := select_next_layers(spec, model.info.blocks, layers):
        for result, instrument in train_layers(runner, layer_indices):
            if instrument:
                instruments[result.layer] = instrument
            layers.append(result)
            on_layer(result)
    sweep_result = SweepResult(
        **dict(summarize_layers(layers)),
        spec=prepared.provenance.resolve_spec(spec),
        provenance=prepared.provenance,
        baseline_loss=prepared.baseline_loss,
        layers=sorted(layers, key=lambda result: result.layer),
    )
    return LocalSweep(sweep_result, instruments)


def probe(
    model: str | Path | LoadedModel,
    texts: Iterable[TextLike] | None = None,
    *,
    device: str | None = None,
    **options: Any,
) -> ProbeResult:
    """Probe on generated tasks, or on labelled `texts`. `options` are those of `ProbeSpec`."""
    from phi_core.probes.runner import run_probe  # scikit-learn is slow to import.

    if texts is not None:
        options["texts"] = list(iterate_texts(texts))
    spec = ProbeSpec(model=_get_model_name(model), **options)
    if not isinstance(model, LoadedModel):
        model = ModelLoader(device).load(spec.model, spec.revision, spec.precision)
    return run_probe(model, spec, spec.texts, Monitor())


def automata_study(*, device: str | None = None, **options: Any) -> AutomataResult:
    """`options` are the fields of `AutomataSpec`."""
    return run_automata(AutomataSpec(**options), choose_device(device), Monitor())
