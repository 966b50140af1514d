"""The inputs that a recipe needs to train a group of layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from phi_core.data.batches import Batch
from phi_core.models.hooked_model import HookedModel
from phi_core.schemas.provenance import Plan
from phi_core.training.activation_cache import ActivationCache
from phi_core.training.statistics import Statistics


@dataclass(frozen=True)
class GroupContext:
    """The depths of a frozen model at which layers train together."""

    cache: ActivationCache
    layer_indices: Sequence[int]
    """In ascending order."""
    kl_weight: float
    plan: Plan
    get_statistics: Callable[[int], Statistics]
    """Returns the statistics at one of `layer_indices`."""
    static_batches: Sequence[Batch] = ()
    """All training batches, if steps should be captured as CUDA graphs."""

    @property
    def model(self) -> HookedModel:
        return self.cache.model

    @property
    def kl_coefficient(self) -> float:
        """The weight of one nat of KL in the objective, in nats of next-token loss."""
        return self.kl_weight / self.model.width
