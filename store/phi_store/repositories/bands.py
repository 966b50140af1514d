"""The `bands` table: verdicts pooled over the sweeps that differ only in layers and seeds."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from phi_common.resources import BandLayer, LayerSummary, ModelBands
from phi_core.evaluation.verdict import WORST_FIRST
from phi_core.schemas.choices import Budget, Precision, RecipeName
from phi_core.schemas.provenance import Preparation, Provenance
from phi_core.schemas.records import Record
from phi_core.schemas.sweep_specs import Limits, SweepSpec
from phi_core.sweeps.bands import summarize_layers
from phi_store.db.engine import insert_if_absent
from phi_store.db.json_columns import StoredSweepSummary
from phi_store.db.tables import Band, Job, Task


class _SweepConditions(Record):
    """What pooled sweeps share. Stored band keys depend on these fields' names and order."""

    model: str
    revision: str
    precision: Precision
    corpus_hash: str
    recipe: RecipeName
    budget: Budget
    steps: int
    kl_weight: float
    context: int
    limits: Limits


@dataclass(frozen=True)
class _TestedLayer:
    """A layer whose task succeeded or failed in one sweep."""

    sweep_id: str
    summary: LayerSummary


def _get_conditions(spec: SweepSpec, provenance: Provenance) -> _SweepConditions:
    return _SweepConditions(
        model=provenance.model.name,
        revision=provenance.model.revision,
        precision=provenance.model.precision,
        corpus_hash=provenance.corpus_hash,
        recipe=spec.recipe,
        budget=spec.budget,
        steps=provenance.plan.steps,
        kl_weight=spec.kl_weight,
        context=provenance.plan.context,
        limits=spec.limits,
    )


def compute_band_key(spec: SweepSpec, provenance: Provenance) -> str:
    """Return a key that is equal for sweeps whose verdicts are comparable."""
    conditions = _get_conditions(spec, provenance)
    return hashlib.sha256(conditions.model_dump_json().encode()).hexdigest()[:32]


def _lock_band(session: Session, key: str) -> Band:
    """Lock the row `key`, after inserting a placeholder if it does not exist."""
    band = None
    while band is None:  # Another transaction may delete the row before it is locked.
        insert_if_absent(
            session, Band, key=key, model="", search="", recipe="", usable=False, view={}
        )
        band = session.get(Band, key, with_for_update=True, populate_existing=True)
    return band


def _list_tested_layers(session: Session, key: str) -> list[_TestedLayer]:
    """Return the tested layers of all sweeps with the band key `key`, newest sweep first."""
    query = select(Job.id, Job.summary).where(Job.band_key == key).order_by(Job.number.desc())
    return [
        _TestedLayer(sweep_id, layer_summary)
        for sweep_id, sweep_summary in session.execute(query)
        for layer_summary in StoredSweepSummary.model_validate(sweep_summary).layers
        if layer_summary.status in ("succeeded", "failed")
    ]


def _get_verdict_rank(tested_layer: _TestedLayer) -> int:
    """Return 0 for the worst verdict. A failed layer, which has no verdict, ranks last."""
    verdict = tested_layer.summary.verdict
    return WORST_FIRST.index(verdict) if verdict else len(WORST_FIRST)


def _pool_layers(
    tested_layers: Sequence[_TestedLayer],
) -> tuple[list[LayerSummary], list[BandLayer]]:
    """Return the summary with the worst verdict, and the pooled result, for each layer index."""
    results_by_layer: dict[int, list[_TestedLayer]] = defaultdict(list)
    for tested_layer in tested_layers:
        results_by_layer[tested_layer.summary.layer].append(tested_layer)
    worst_summaries, band_layers = [], []
    for layer_index, results in sorted(results_by_layer.items()):
        worst_result = min(results, key=_get_verdict_rank)
        verdict = worst_result.summary.verdict
        has_disagreement = any(
            result.summary.seeds_agree is False or result.summary.verdict not in (None, verdict)
            for result in results
        )
        worst_summaries.append(worst_result.summary)
        band_layers.append(
            BandLayer(
                layer=layer_index,
                verdict=verdict,
                sweep=worst_result.sweep_id,
                disagreement=has_disagreement,
            )
        )
    return worst_summaries, band_layers


def _build_model_bands(session: Session, key: str) -> ModelBands | None:
    """Pool the sweeps with the band key `key`. Returns None if none of them has a verdict."""
    tested_layers = _list_tested_layers(session, key)
    verdict_sweep_ids = [layer.sweep_id for layer in tested_layers if layer.summary.verdict]
    if not verdict_sweep_ids:
        return None
    latest_sweep_id = verdict_sweep_ids[0]
    spec_json, preparation_json = session.execute(
        select(Job.spec, Task.result)
        .join(Task)
        .where(Job.id == latest_sweep_id, Task.layer.is_(None))
    ).one()
    provenance = Preparation.model_validate(preparation_json).provenance
    worst_summaries, band_layers = _pool_layers(tested_layers)
    return ModelBands(
        **_get_conditions(SweepSpec.model_validate(spec_json), provenance).model_dump(),
        **summarize_layers(worst_summaries).model_dump(),
        blocks=provenance.model.blocks,
        quantization=provenance.model.quantization,
        adapter=provenance.model.adapter,
        corpus_label=provenance.corpus_label,
        builtin_corpus=provenance.builtin_corpus,
        sweeps=len(set(verdict_sweep_ids)),
        latest_sweep=latest_sweep_id,
        layers=band_layers,
    )


def refresh_band(session: Session, key: str) -> None:
    """Rebuild the row `key` from its sweeps, or delete it if none of them has a verdict."""
    # The lock comes first, so the later of two concurrent refreshes reads the earlier one's sweep.
    band = _lock_band(session, key)
    model_bands = _build_model_bands(session, key)
    if model_bands is None:
        session.delete(band)
        return
    band.model = model_bands.model.lower()
    band.recipe = model_bands.recipe
    band.usable = bool(model_bands.bands)
    band.search = f"{model_bands.model}\n{model_bands.corpus_label}".lower()
    band.view = model_bands.model_dump(mode="json")


def list_bands(
    session: Session, offset: int, limit: int, search: str, recipe: str | None, usable: bool | None
) -> list[str]:
    """Return one page of `ModelBands` as stored JSON text, ordered by model name.

    Args:
        offset: The number of rows to skip.
        limit: The maximum number of rows.
        search: A case-insensitive substring of the model name or corpus label. "" matches all.
        recipe: The recipe to match. None matches all.
        usable: Whether a row must have a usable layer, or must have none. None matches all.
    """
    query = (
        select(cast(Band.view, Text))
        .order_by(Band.model, Band.usable.desc(), Band.key)
        .offset(offset)
        .limit(limit)
    )
    if search:
        query = query.where(Band.search.contains(search.lower(), autoescape=True))
    if recipe:
        query = query.where(Band.recipe == recipe)
    if usable is not None:
        query = query.where(Band.usable == usable)
    return list(session.scalars(query))
