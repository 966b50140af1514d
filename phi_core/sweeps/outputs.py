"""Turn the trained seeds of one depth into its result and its instrument."""

from dataclasses import dataclass

from phi_core.evaluation.verdict import combine_seeds, compute_verdict
from phi_core.instruments.instrument import Instrument
from phi_core.instruments.percentile import build_heldout_table
from phi_core.models.devices import describe_device
from phi_core.models.loading import LoadedModel
from phi_core.schemas.instrument_metadata import InstrumentMetadata
from phi_core.schemas.provenance import Provenance
from phi_core.schemas.sweep_results import LayerResult, SeedResult
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.schemas.training_config import TrainingConfig
from phi_core.sweeps.group_run import TrainedLayer


@dataclass(frozen=True)
class OutputBuilder:
    spec: SweepSpec
    model: LoadedModel
    provenance: Provenance
    training_config: TrainingConfig

    def _build_seed_result(self, seed: int, trained: TrainedLayer) -> SeedResult:
        measurements = trained.measurements
        verdict, reason = compute_verdict(measurements, self.spec.limits, self.model.info.width)
        return SeedResult(**dict(measurements), seed=seed, verdict=verdict, reason=reason)

    def build_outputs(
        self, layer_index: int, trained_by_seed: dict[int, TrainedLayer], seconds: float
    ) -> tuple[LayerResult, Instrument]:
        """Return the depth's result, and the instrument of the seed that the result reports."""
        seed_results = [self._build_seed_result(*item) for item in trained_by_seed.items()]
        device = describe_device(self.model.hooked_model.device)
        result = combine_seeds(layer_index, seed_results).model_copy(
            update={"seconds": seconds, "device": device}
        )
        assert result.seed is not None
        reported = trained_by_seed[result.seed]
        metadata = InstrumentMetadata(
            spec=self.provenance.resolve_spec(self.spec),
            provenance=self.provenance,
            shape=reported.layer.config,
            training=self.training_config,
            result=result,
        )
        heldout_table = build_heldout_table(reported.heldout_phi, self.provenance.plan.context - 1)
        return result, Instrument(metadata, reported.layer, self.model, heldout_table)
