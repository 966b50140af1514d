"""An instrument is a trained PHi layer with its base model and metadata."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from phi_core.errors import InputError
from phi_core.evaluation.verdict import check_layer_is_usable
from phi_core.instruments.percentile import compute_percentile
from phi_core.instruments.scoring import Scorer, TokenizedText
from phi_core.intervals import Array
from phi_core.layers.base import PhiLayer
from phi_core.layers.registry import LAYER_CLASSES
from phi_core.models.loading import LoadedModel, ModelLoader
from phi_core.progress import ProgressCallback, ignore_progress
from phi_core.schemas.instrument_metadata import (
    FORMAT_VERSION,
    METADATA_FILE,
    WEIGHTS_FILE,
    InstrumentMetadata,
)
from phi_core.schemas.provenance import ModelInfo
from phi_core.schemas.scoring_results import ScoredText
from phi_core.schemas.texts import TextLike, iterate_texts

HELDOUT_TENSOR_NAME = "heldout_phi"
"""The key, in the weights file, of the PHi at each position of the held-out windows."""


def upgrade_instrument(
    metadata: InstrumentMetadata, tensors: dict[str, Tensor]
) -> tuple[InstrumentMetadata, dict[str, Tensor]]:
    """Convert a stored instrument's `metadata` and `tensors` to the current format.

    Format 1 has only each held-out window's mean PHi, which gives a percentile that is biased by
    length. It gets a table with no windows, so its percentiles are null. Formats 1 and 2 list
    those means in the metadata, and `InstrumentMetadata.parse` ignores them. Their `shape`
    also has `recall` and `gain`, which every sweep set to 1.
    """
    if metadata.format_version == 1:
        empty_table = torch.empty(0, metadata.provenance.plan.context - 1)
        tensors = tensors | {HELDOUT_TENSOR_NAME: empty_table}
    shape = {name: size for name, size in metadata.shape.items() if name not in ("recall", "gain")}
    return metadata.model_copy(update={"format_version": FORMAT_VERSION, "shape": shape}), tensors


class Instrument:
    """Scores text with a trained PHi layer.

    Args:
        metadata: The sweep's spec and provenance, and the layer's configuration and result.
        layer: The trained layer.
        model: The model in which `layer` was trained.
        heldout_table: PHi [windows, context - 1] on held-out text, for percentiles.

    Raises:
        InputError: The fingerprint of `model` is not the one in `metadata`.
    """

    def __init__(
        self,
        metadata: InstrumentMetadata,
        layer: PhiLayer,
        model: LoadedModel,
        heldout_table: Array,
    ) -> None:
        expected = metadata.provenance.model
        if not model.has_fingerprint(expected.fingerprint):
            raise InputError(
                f"The weights of {model.info.name} (fingerprint {model.info.fingerprint}) differ "
                f"from those that this instrument was trained in: {expected.name} at revision "
                f"{expected.revision} (fingerprint {expected.fingerprint})."
            )
        self.metadata, self.layer, self.model = metadata, layer, model
        self.heldout_table = heldout_table

    @classmethod
    def _restore(cls, metadata: InstrumentMetadata, weights: bytes, model: LoadedModel) -> Self:
        """Build the layer that `metadata` describes from `weights`, a safetensors file's bytes."""
        try:
            metadata, tensors = upgrade_instrument(metadata, load(weights))
            layer = LAYER_CLASSES[metadata.spec.recipe](**metadata.shape)
            heldout_table = tensors.pop(HELDOUT_TENSOR_NAME).double().numpy()
            layer.load_state_dict(tensors)
        except (SafetensorError, RuntimeError, KeyError) as error:
            raise InputError(
                f"{WEIGHTS_FILE} is corrupt or does not match {METADATA_FILE}: {error}"
            ) from error
        return cls(metadata, layer, model, heldout_table)

    @classmethod
    def from_files(
        cls, read_file: Callable[[str], bytes], load_model: Callable[[ModelInfo], LoadedModel]
    ) -> Self:
        """Load an instrument from any storage. Errors of the two callbacks propagate.

        Args:
            read_file: Returns the content of the instrument's file with the given name.
            load_model: Returns the model for the stored provenance. It is called once, after both
                files have been read.

        Raises:
            InputError: A file is invalid or has a newer format, or the model's weights differ.
        """
        metadata = InstrumentMetadata.from_json(read_file(METADATA_FILE))
        weights = read_file(WEIGHTS_FILE)
        return cls._restore(metadata, weights, load_model(metadata.provenance.model))

    @classmethod
    def load(
        cls,
        directory: str | Path,
        model: str | Path | LoadedModel | None = None,
        device: str | None = None,
    ) -> Self:
        """Load a saved or exported instrument.

        Args:
            directory: The directory with the instrument's files.
            model: The base model, or its current name or directory. None loads the recorded one.
            device: The device on which to load the model. None takes CUDA if it is available.

        Raises:
            InputError: A file is missing or invalid, or the model is missing or has other weights.
            HubUnavailableError: The Hub request failed, and the model is not cached.
        """

        def read_file(file_name: str) -> bytes:
            try:
                return Path(directory, file_name).read_bytes()
            except OSError as error:
                raise InputError(f"{directory} is not an instrument directory: {error}") from error

        def load_model(info: ModelInfo) -> LoadedModel:
            if isinstance(model, LoadedModel):
                return model
            if model:
                return ModelLoader(device).load(str(model), precision=info.precision)
            return ModelLoader(device).load_pinned(info)

        return cls.from_files(read_file, load_model)

    def serialize_files(self) -> dict[str, bytes]:
        """Return the content of each of the instrument's files, by file name."""
        tensors = {
            name: tensor.cpu().contiguous() for name, tensor in self.layer.state_dict().items()
        }
        tensors[HELDOUT_TENSOR_NAME] = torch.from_numpy(self.heldout_table).float()
        return {
            WEIGHTS_FILE: save(tensors),
            METADATA_FILE: self.metadata.model_dump_json(indent=1).encode(),
        }

    def save(self, directory: str | Path) -> None:
        """Write the instrument's files to `directory`, creating it and overwriting as needed."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        for file_name, content in self.serialize_files().items():
            Path(directory, file_name).write_bytes(content)

    def score(
        self,
        texts: TextLike | Iterable[TextLike],
        *,
        allow_flagged: bool = False,
        tokens: bool = True,
    ) -> list[ScoredText]:
        """Return the PHi and next-token loss of each text, in nats per token and in input order.

        Args:
            texts: One text or several, in any form that `iterate_texts` accepts.
            allow_flagged: Whether to score with a layer whose verdict is not `usable`.
            tokens: Whether each result includes its per-token values.

        Raises:
            InputError: A text is invalid, or the layer is flagged and `allow_flagged` is false.
        """
        return list(self.stream(texts, allow_flagged=allow_flagged, tokens=tokens))

    def stream(
        self,
        texts: TextLike | Iterable[TextLike],
        *,
        allow_flagged: bool = False,
        tokens: bool = True,
        report: ProgressCallback = ignore_progress,
    ) -> Iterator[ScoredText]:
        """A lazy `score`, in constant memory. `report` receives the number of texts scored."""
        scorer = build_scorer([self], allow_flagged=allow_flagged)
        return (
            self._build_result(text, include_tokens=tokens)
            for text in scorer.score_texts(iterate_texts(texts), report)
        )

    def _build_result(self, text: TokenizedText, *, include_tokens: bool) -> ScoredText:
        token_losses, [token_phis] = text.metrics.loss, text.metrics.phi
        mean_phi = float(token_phis.mean())
        window_size = self.metadata.provenance.plan.context - 1
        token_rows = zip(text.token_texts, token_phis.tolist(), token_losses.tolist(), strict=True)
        result_fields: dict[str, Any] = {
            "phi": mean_phi,
            "loss": float(token_losses.mean()),
            "n_tokens": len(text.token_texts),
            "unseen_prompt_tokens": text.count_unseen_prompt_tokens(window_size),
            "percentile": compute_percentile(
                mean_phi, text.iterate_spans(window_size), self.heldout_table
            ),
            "verdict": self.metadata.result.verdict,
            "tokens": [
                {"text": token_text, "phi": phi, "loss": loss}
                for token_text, phi, loss in (token_rows if include_tokens else ())
            ],
        }
        return ScoredText.model_validate(text.source.build_result_row(result_fields))


def build_scorer(instruments: Sequence[Instrument], *, allow_flagged: bool) -> Scorer:
    """Return one scorer for the layers of all `instruments`, in their order.

    Raises:
        InputError: The instruments are incompatible, or one is flagged and `allow_flagged` is
            false.
    """
    fingerprints = {instrument.model.info.fingerprint for instrument in instruments}
    contexts = {instrument.metadata.provenance.plan.context for instrument in instruments}
    results = [instrument.metadata.result for instrument in instruments]
    layers = {instrument.metadata.result.layer: instrument.layer for instrument in instruments}
    if len(fingerprints) != 1 or len(contexts) != 1 or len(layers) != len(instruments):
        raise InputError(
            "`instruments` must be non-empty, share one model fingerprint and context length, and "
            f"have distinct layer indices; got fingerprints={sorted(fingerprints)}, "
            f"contexts={sorted(contexts)}, layers={[result.layer for result in results]}."
        )
    for result in results:
        check_layer_is_usable(result, allow_flagged=allow_flagged)
    [context] = contexts
    return Scorer(instruments[0].model, layers, context)
