"""Plan a sweep from a model's configuration, without its weights and without a corpus."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from phi_core.errors import InputError
from phi_core.models.devices import choose_device, describe_device, has_fast_bf16
from phi_core.models.files import ModelFiles, locate_model
from phi_core.models.loading import DTYPES, MIN_BF16_WIDTH
from phi_core.models.pretrained import Pretrained, read_config
from phi_core.models.shape import build_model
from phi_core.schemas.choices import Precision
from phi_core.schemas.dry_run import DryRun, PlannedGroup
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.budgets import (
    BUDGETS,
    get_target_token_count,
    make_plan,
    resolve_layer_indices,
)
from phi_core.sweeps.planner import Planner, measure_free_bytes
from phi_core.sweeps.profiles import ModelProfile, profile_layer, profile_model
from phi_core.training.recipes import RECIPES

CUDA_CONTEXT_BYTES = 3 * 2**29
"""What the driver and the CUDA libraries take of a card, with a margin."""
EVALUATION_WINDOWS_PER_HELDOUT_WINDOW = 2.5
"""A held-out window, its share of the paired controls, and its share of the generated ones."""


def _profile_without_weights(
    files: ModelFiles, precision: Precision, context: int
) -> tuple[ModelProfile, int]:
    """The profile, and `context` shortened to the model's own limit."""
    try:
        with FakeTensorMode():
            model = Pretrained(build_model(files, DTYPES[precision]))
            context = min(context, model.context_limit or context)
            return profile_model(model, context, torch.device("cpu")), context
    except RuntimeError as error:
        raise InputError(
            f"{files.name} cannot be planned without its weights, since its forward pass depends "
            f"on their values. A worker plans it once it is loaded. The cause: {error!r}"
        ) from error


def _plan_groups(planner: Planner, layer_indices: list[int], free_bytes: int) -> list[PlannedGroup]:
    groups = []
    while layer_indices:
        plan = planner.plan_group(planner.select_group(layer_indices, free_bytes), free_bytes)
        required_bytes = len(plan.layer_indices) * planner.get_state_bytes(planner.training_tokens)
        cache_bytes = plan.training_cache_bytes + plan.evaluation_cache_bytes
        groups.append(
            PlannedGroup(
                layers=plan.layer_indices,
                micro_batch_tokens=plan.micro_batch_tokens,
                cache_bytes=cache_bytes,
                peak_bytes=planner.model.weight_bytes + cache_bytes + plan.step_bytes,
                flops=planner.estimate_training_flops(
                    plan.layer_indices, cached=plan.training_cache_bytes >= required_bytes
                ),
            )
        )
        layer_indices = layer_indices[len(plan.layer_indices) :]
    return groups


def plan_dry_run(
    spec: SweepSpec,
    allowed_directories: Sequence[Path] | None = None,
    gpu_memory_gib: float | None = None,
    cache_bytes: int | None = None,
    max_group_size: int | None = None,
) -> DryRun:
    """Plan `spec` for a corpus that fills its budget, with every latent dimension kept.

    Args:
        allowed_directories: Where local models may be. None allows any directory.
        gpu_memory_gib: Plan for a bf16 GPU of this size, in place of this machine's device.
        cache_bytes, max_group_size: The worker's settings of the same names.

    Raises:
        InputError: If the model cannot be found or traced, or a layer is out of range.
    """
    if gpu_memory_gib is None:
        device = choose_device(None)
        device_type, device_name, supports_bf16 = (
            device.type,
            describe_device(device),
            has_fast_bf16(device),
        )
        available_bytes = measure_free_bytes(device)
    else:
        device_type, device_name, supports_bf16 = "cuda", f"a {gpu_memory_gib:g} GiB GPU", True
        available_bytes = max(0, round(gpu_memory_gib * 2**30) - CUDA_CONTEXT_BYTES)
    files = locate_model(spec.model, spec.revision, allowed_directories)
    width = getattr(read_config(files).get_text_config(), "hidden_size", MIN_BF16_WIDTH)
    auto_precision: Precision = "bf16" if supports_bf16 and width >= MIN_BF16_WIDTH else "fp32"
    precision = auto_precision if spec.precision == "auto" else spec.precision
    model, context = _profile_without_weights(files, precision, spec.context)

    recipe, heldout_windows = RECIPES[spec.recipe], BUDGETS[spec.budget].max_heldout_windows
    train_tokens = get_target_token_count(spec.budget, model.width)
    plan = make_plan(spec, model.width, context, train_tokens, heldout_windows)
    placeholder_windows = [[0] * (context - 1)] * (train_tokens // (context - 1))
    planner = Planner(
        model=model,
        layer=profile_layer(recipe, model.width, model.width, context),
        recipe=recipe,
        plan=plan,
        device_type=device_type,
        training_tokens=context * len(recipe.augment_windows(placeholder_windows)),
        evaluation_tokens=round(EVALUATION_WINDOWS_PER_HELDOUT_WINDOW * heldout_windows * context),
        max_group_size=max_group_size,
        cache_bytes=cache_bytes,
    )
    layer_indices = resolve_layer_indices(spec, model.block_count)
    groups = _plan_groups(planner, layer_indices, max(0, available_bytes - model.weight_bytes))
    steps_per_seed = plan.steps * (1 + recipe.surrogate_steps_multiplier)
    return DryRun(
        model=spec.model,
        precision=precision,
        device=device_name,
        available_bytes=available_bytes,
        weight_bytes=model.weight_bytes,
        plan=plan,
        groups=groups,
        peak_bytes=max(group.peak_bytes for group in groups),
        tokens=spec.seeds * len(layer_indices) * steps_per_seed * plan.batch_tokens,
        flops=spec.seeds * sum(group.flops for group in groups),
    )
