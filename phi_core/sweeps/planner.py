"""Choose the group size, the micro-batch size and the cache sizes from a device's free memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

from phi_core.models.head import CHUNK_LOGITS
from phi_core.schemas.provenance import Plan
from phi_core.sweeps.profiles import LayerProfile, ModelProfile
from phi_core.training.losses import get_candidate_count
from phi_core.training.recipes import Recipe

USABLE_MEMORY_FRACTION = 0.85
"""The rest is a margin for fragmentation, and for the error of the estimates."""
CPU_CACHE_FRACTION, MAX_CPU_CACHE_BYTES = 0.25, 4 * 2**30
"""Host memory is shared with other processes, so the caches take only a part of it."""
EVALUATION_CACHE_FRACTION = 0.05
FP32_BYTES = 4
LOGIT_BYTES = 3 * FP32_BYTES
"""A logit's log-probability, its gradient, and the gradient of the softmax exist together."""


def measure_free_bytes(device: torch.device) -> int:
    """The memory that this process can still allocate on `device`."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = int(torch.cuda.get_per_process_memory_fraction(device.index) * total_bytes)
    return min(free_bytes, allowed_bytes - torch.cuda.memory_reserved(device))


@dataclass(frozen=True)
class GroupPlan:
    layer_indices: list[int]
    micro_batch_tokens: int
    training_cache_bytes: int
    evaluation_cache_bytes: int
    step_bytes: int
    """The predicted peak of a training step, without the model's weights and the caches."""


@dataclass(frozen=True)
class Planner:
    """Estimates for one sweep. `layer` should be profiled at the largest possible latent size."""

    model: ModelProfile
    layer: LayerProfile
    recipe: Recipe
    plan: Plan
    device_type: str
    training_tokens: int
    """The tokens of all training batches, with padding."""
    evaluation_tokens: int
    """The tokens of all evaluation batches, with padding."""
    max_group_size: int | None = None
    """By default unlimited, but 1 on a CPU, whose time goes to arithmetic and not to dispatch."""
    cache_bytes: int | None = None
    """The limit on both caches together. By default it follows from the free memory."""

    def _count_upper_blocks(self, layer_indices: Sequence[int]) -> int:
        return sum(self.model.block_count - 1 - index for index in layer_indices)

    def _get_candidate_count(self) -> int:
        return get_candidate_count(self.plan.batch_tokens, self.model.vocabulary_size)

    def _estimate_workspace_bytes(self) -> int:
        """One chunk of exact logits.

        With CUDA graphs, a step's memory stays reserved while the learning curve is evaluated.
        Without them, only the exact softmax adds a chunk to a step's peak.
        """
        if self.device_type != "cuda" and self.recipe.samples_vocabulary:
            return 0
        chunk_logits = CHUNK_LOGITS.get(self.device_type, CHUNK_LOGITS["cpu"])
        return LOGIT_BYTES * min(chunk_logits, self.plan.batch_tokens * self.model.vocabulary_size)

    def estimate_step_bytes(self, layer_indices: Sequence[int], micro_batch_tokens: int) -> int:
        """The peak memory of an end-to-end step, without the model's weights and the caches."""
        model, layer = self.model, self.layer
        # A parameter has a value, a gradient and two moments.
        layer_bytes = FP32_BYTES * (4 * layer.parameter_count + layer.buffer_count)
        if model.element_bytes < FP32_BYTES:  # Autocast makes a copy of each matrix.
            layer_bytes += model.element_bytes * (layer.parameter_count + layer.buffer_count)
        # The unmodified state, the decoded state and the head's input.
        token_bytes = layer.activation_bytes + 3 * model.width * model.element_bytes
        if self.recipe.samples_vocabulary:
            token_bytes += LOGIT_BYTES * self._get_candidate_count()
        block_bytes = self._count_upper_blocks(layer_indices) * model.block_activation_bytes
        activation_bytes = micro_batch_tokens * (block_bytes + len(layer_indices) * token_bytes)
        return round(
            len(layer_indices) * layer_bytes + activation_bytes + self._estimate_workspace_bytes()
        )

    def estimate_end_to_end_flops(self, layer_indices: Sequence[int]) -> float:
        """The FLOPs per token of an end-to-end step of a group, given its hidden states."""
        model = self.model
        # The weights are frozen, so a backward pass costs as much as a forward pass.
        block_flops = 2 * model.block_flops * self._count_upper_blocks(layer_indices)
        if self.recipe.samples_vocabulary:
            head_flops = 2 * (2 * model.width * self._get_candidate_count())
        else:  # The backward pass recomputes the logits.
            head_flops = 3 * (2 * model.width * model.vocabulary_size)
        return block_flops + len(layer_indices) * (head_flops + self.layer.flops)

    def estimate_training_flops(self, layer_indices: Sequence[int], *, cached: bool) -> float:
        """The FLOPs of a group's training steps. Preparation and evaluation are not counted."""
        end_to_end_tokens = self.plan.steps * self.plan.batch_tokens
        surrogate_tokens = end_to_end_tokens * self.recipe.surrogate_steps_multiplier
        lower_tokens = end_to_end_tokens + surrogate_tokens
        if cached:
            lower_tokens = min(lower_tokens, self.training_tokens)
        return (
            end_to_end_tokens * self.estimate_end_to_end_flops(layer_indices)
            + surrogate_tokens * len(layer_indices) * self.layer.flops
            + lower_tokens * (layer_indices[-1] + 1) * self.model.block_flops
        )

    def get_state_bytes(self, token_count: int) -> int:
        return token_count * self.model.width * self.model.element_bytes

    def _plan_evaluation_cache(self, free_bytes: int) -> int:
        required_bytes = 2 * self.get_state_bytes(self.evaluation_tokens)  # States and features.
        if self.cache_bytes is not None:
            return min(required_bytes, self.cache_bytes // 2)
        return min(required_bytes, int(EVALUATION_CACHE_FRACTION * free_bytes))

    def _get_step_budget(self, free_bytes: int) -> int:
        cache_bytes = self.cache_bytes or self._plan_evaluation_cache(free_bytes)
        return int(USABLE_MEMORY_FRACTION * free_bytes) - cache_bytes

    def select_group(self, candidates: Sequence[int], free_bytes: int) -> list[int]:
        """The longest prefix of the ascending `candidates` that fits, and at least one of them."""
        size = self.max_group_size or (1 if self.device_type == "cpu" else len(candidates))
        group, budget = list(candidates[:size]), self._get_step_budget(free_bytes)
        while len(group) > 1 and self.estimate_step_bytes(group, self.plan.batch_tokens) > budget:
            group.pop()
        return group

    def _plan_training_cache(self, group_size: int, spare_bytes: int, free_bytes: int) -> int:
        required_bytes = group_size * self.get_state_bytes(self.training_tokens)
        if self.cache_bytes is not None:
            return min(required_bytes, self.cache_bytes - self._plan_evaluation_cache(free_bytes))
        if self.device_type == "cpu":
            shared_limit = min(int(CPU_CACHE_FRACTION * free_bytes), MAX_CPU_CACHE_BYTES)
            return max(0, min(required_bytes, spare_bytes, shared_limit))
        # A partial cache would double the number of CUDA graphs.
        return required_bytes if required_bytes <= spare_bytes else 0

    def plan_group(self, layer_indices: Sequence[int], free_bytes: int) -> GroupPlan:
        """Fit a group into `free_bytes`, which excludes the model's weights."""
        context, budget = self.plan.context, self._get_step_budget(free_bytes)
        row_count = self.plan.batch_tokens // context
        while (
            row_count > 1 and self.estimate_step_bytes(layer_indices, row_count * context) > budget
        ):
            row_count = -(-row_count // 2)
        step_bytes = self.estimate_step_bytes(layer_indices, row_count * context)
        return GroupPlan(
            layer_indices=list(layer_indices),
            micro_batch_tokens=row_count * context,
            training_cache_bytes=self._plan_training_cache(
                len(layer_indices), budget - step_bytes, free_bytes
            ),
            evaluation_cache_bytes=self._plan_evaluation_cache(free_bytes),
            step_bytes=step_bytes,
        )
