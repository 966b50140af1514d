"""The mean loss and PHi of each text, under one or more instruments of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phi_core.errors import InputError
from phi_core.instruments.instrument import Instrument, build_scorer
from phi_core.intervals import Array
from phi_core.progress import ProgressCallback, scale_progress
from phi_core.schemas.provenance import ModelInfo
from phi_core.schemas.scoring_results import describe_unseen_prompts
from phi_core.schemas.study_results import InstrumentOutcome, LayerReference
from phi_core.schemas.texts import Text

Instruments = Instrument | Sequence[Instrument]


@dataclass(frozen=True)
class LayerScores:
    reference: LayerReference
    phi: Array
    """[texts]: the mean PHi in nats per token."""


@dataclass(frozen=True)
class TextScoreTable:
    model_info: ModelInfo
    texts: Sequence[Text]
    token_counts: Array
    """[texts]: the number of scored tokens."""
    unseen_prompt_token_counts: list[int]
    """For each text, the number of prompt tokens that did not fit the context."""
    loss: Array
    """[texts]: the mean next-token loss in nats per token."""
    layer_scores: list[LayerScores]
    """One for each instrument."""

    def _build_rows(self) -> list[dict[str, Any]]:
        return [
            text.build_result_row(
                {
                    "layer": scores.reference.layer,
                    "verdict": scores.reference.verdict,
                    "phi": scores.phi[index],
                    "loss": self.loss[index],
                    "n_tokens": int(self.token_counts[index]),
                    "unseen_prompt_tokens": self.unseen_prompt_token_counts[index],
                }
            )
            for scores in self.layer_scores
            for index, text in enumerate(self.texts)
        ]

    def build_outcome(self, finding: str) -> InstrumentOutcome:
        """The fields that all results share. A note on truncated prompts follows `finding`."""
        truncation_note = describe_unseen_prompts(self.unseen_prompt_token_counts)
        return InstrumentOutcome(
            model=self.model_info,
            unseen_prompt_tokens=sum(self.unseen_prompt_token_counts),
            finding=f"{finding} {truncation_note}" if truncation_note else finding,
            rows=self._build_rows(),
        )


def _get_layer_reference(instrument: Instrument) -> LayerReference:
    return LayerReference(**instrument.metadata.result.model_dump(include={"layer", "verdict"}))


def compute_score_table(
    instruments: Instruments, texts: Sequence[Text], allow_flagged: bool, report: ProgressCallback
) -> TextScoreTable:
    """Score `texts` with all `instruments` in one forward pass.

    Raises `InputError` if an instrument is not `usable` and `allow_flagged` is false, or if a
    text's loss or PHi is not finite.
    """
    if isinstance(instruments, Instrument):
        instruments = [instruments]
    scorer = build_scorer(instruments, allow_flagged=allow_flagged)
    token_counts, unseen_counts, mean_losses, mean_phis = [], [], [], []
    scored_texts = scorer.score_texts(texts, scale_progress(report, 0, 1 / len(texts)))
    for text, scored_text in zip(texts, scored_texts, strict=True):
        mean_loss = float(scored_text.metrics.loss.mean())
        mean_phi_by_layer = scored_text.metrics.phi.mean(1).tolist()
        if not np.isfinite([mean_loss, *mean_phi_by_layer]).all():
            raise InputError(
                f"{text.get_origin()}: the loss or PHi is not finite; got loss={mean_loss}, "
                f"phi={mean_phi_by_layer}."
            )
        token_counts.append(len(scored_text.token_texts))
        unseen_counts.append(scored_text.count_unseen_prompt_tokens(scorer.context - 1))
        mean_losses.append(mean_loss)
        mean_phis.append(mean_phi_by_layer)
    return TextScoreTable(
        model_info=instruments[0].model.info,
        texts=texts,
        token_counts=np.array(token_counts, float),
        unseen_prompt_token_counts=unseen_counts,
        loss=np.array(mean_losses),
        layer_scores=[
            LayerScores(_get_layer_reference(instrument), phi)
            for instrument, phi in zip(instruments, np.array(mean_phis).T, strict=True)
        ],
    )


def format_layer_reference(reference: LayerReference) -> str:
    """For example "layer 3", or "layer 3 (degraded)" if the layer is flagged."""
    if reference.verdict == "usable":
        return f"layer {reference.layer}"
    return f"layer {reference.layer} ({reference.verdict})"
