"""The verdict: a pure function of a layer's measurements and the sweep's limits."""

from collections.abc import Sequence
from typing import get_args

from phi_core.errors import InputError
from phi_core.schemas.records import Verdict
from phi_core.schemas.sweep_results import LayerResult, Measurements, SeedResult
from phi_core.schemas.sweep_specs import Limits

WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
GATING_CONTROLS = "shuffled", "repeated"
CONTROL_RATIO_WARNING_MARGIN = 0.08
"""The range of a control's ratio over three seeds, at the edge of SmolLM2-135M's band."""


def compute_verdict(measured: Measurements, limits: Limits, width: int) -> tuple[Verdict, str]:
    """Return the worst verdict that applies, and its reason. `width` is the model's hidden size."""
    if degradation := _check_degradation(measured, limits, width):
        verdict, reason = degradation
        return verdict, reason + _suggest_fix(verdict, measured, limits)
    if bypass := _describe_bypass(measured, limits):
        return "bypassed", f"Information goes round the layer: {bypass}."
    if failure := _describe_failed_control(measured, limits):
        return "uninformative", f"The model is intact, but {failure}.{_suggest_budget(measured)}"
    return "usable", _describe_usable_layer(measured, limits)


def compute_verdict_against_baseline(
    measured: Measurements, limits: Limits, width: int
) -> tuple[Verdict, str]:
    """The verdict of a model that was trained with its layer. Its tasks replace the controls."""
    return _check_degradation(measured, limits, width) or (
        "usable",
        f"The model is intact: its loss is {measured.loss_delta:+.3f} nats from the baseline "
        "model's.",
    )


def has_excess_output_drift(measured: Measurements, limits: Limits) -> bool:
    """Whether `output_kl` is over its limit while the loss is not: the layer adapts the model."""
    if measured.loss_delta is None or measured.output_kl is None:
        return False
    return measured.output_kl > limits.output_kl and measured.loss_delta < limits.loss_delta


def is_inconclusive(measured: Measurements, limits: Limits) -> bool:
    """Whether an interval contains a limit, so that more held-out text could change the verdict."""
    if measured.loss_delta_ci is None or measured.loss_delta_ci[0] > limits.loss_delta:
        return False
    return measured.loss_delta_ci[1] > limits.loss_delta or any(
        low < limits.control_ratio < high for low, high in _list_gating_intervals(measured)
    )


def combine_seeds(layer_index: int, seeds: Sequence[SeedResult]) -> LayerResult:
    """The result of a depth: the measurements of the first seed that has the worst verdict."""
    worst = min(seeds, key=lambda seed: WORST_FIRST.index(seed.verdict))
    lower_bounds = [low for seed in seeds for low, _ in _list_gating_intervals(seed)]
    fields = worst.model_dump() | {"separation": min(lower_bounds, default=None)}
    if len(seeds) > 1:
        seeds_agree = len({seed.verdict for seed in seeds}) == 1
        fields |= {"seeds": seeds, "seeds_agree": seeds_agree}
        if not seeds_agree:
            verdicts = ", ".join(f"seed {seed.seed} is {seed.verdict}" for seed in seeds)
            fields["reason"] = f"The seeds disagree: {verdicts}. {worst.reason}"
    return LayerResult(layer=layer_index, **fields)


def check_layer_is_usable(
    result: LayerResult, *, allow_flagged: bool, error_class: type[InputError] = InputError
) -> None:
    """Raise `error_class` if the layer's verdict is not `usable`, unless `allow_flagged`."""
    if result.verdict != "usable" and not allow_flagged:
        raise error_class(
            f"Layer {result.layer} is {result.verdict}. {result.reason} Set `allow_flagged` to "
            "score with it all the same."
        )


def _list_gating_intervals(measured: Measurements) -> list[tuple[float, float]]:
    controls = [measured.controls.get(kind) for kind in GATING_CONTROLS]
    return [control.ratio_ci for control in controls if control and control.ratio_ci]


def _check_degradation(
    measured: Measurements, limits: Limits, width: int
) -> tuple[Verdict, str] | None:
    """The verdict and reason of a layer that does not leave the model intact, or None."""
    required = measured.loss_delta, measured.loss_delta_ci, measured.output_kl
    if measured.mean_kl is None or None in required:
        return "diverged", "A loss or the KL is not finite."
    if not (exceeded_limit := _describe_exceeded_limit(measured, limits)):
        return None
    if measured.mean_kl / width < limits.collapse_kl:
        return "collapsed", (
            f"The layer passes almost nothing (KL {measured.mean_kl:.2f} nats), so its low PHi "
            f"means nothing: {exceeded_limit}. Lower `kl_weight`."
        )
    verb = "may disturb" if _are_estimates_within_limits(measured, limits) else "disturbs"
    return "degraded", f"The layer {verb} the model: {exceeded_limit}."


def _describe_exceeded_limit(measured: Measurements, limits: Limits) -> str | None:
    assert measured.loss_delta_ci is not None and measured.output_kl is not None
    if (upper_bound := measured.loss_delta_ci[1]) > limits.loss_delta:
        return (
            f"next-token loss changes by {measured.loss_delta:+.3f} nats and may rise by as much "
            f"as {upper_bound:.3f} (limit {limits.loss_delta:g})"
        )
    if measured.output_kl > limits.output_kl:
        return f"its predictions move by {measured.output_kl:.2f} nats (limit {limits.output_kl:g})"
    return None


def _are_estimates_within_limits(measured: Measurements, limits: Limits) -> bool:
    """Whether the point estimates pass, so that only a confidence interval can exceed a limit."""
    assert measured.loss_delta is not None and measured.output_kl is not None
    return measured.loss_delta <= limits.loss_delta and measured.output_kl <= limits.output_kl


def _describe_bypass(measured: Measurements, limits: Limits) -> str | None:
    leak, swap_loss_delta = measured.leak, measured.swap_loss_delta
    if leak is not None and leak > limits.leak:
        return f"with the latents held fixed, other input tokens move a logit by {leak:.2g}"
    if swap_loss_delta is not None and swap_loss_delta <= limits.loss_delta:
        return f"another text's latents change the loss by only {swap_loss_delta:+.3f} nats"
    return None


def _describe_failed_control(measured: Measurements, limits: Limits) -> str | None:
    requirement = f"(it needs {limits.control_ratio:g})"
    for kind in GATING_CONTROLS:
        control = measured.controls.get(kind)
        if control is None or control.ratio_ci is None:
            return f"held-out text could not be compared with its {kind} version"
        if control.ratio_ci[0] < limits.control_ratio:
            return (
                f"held-out text scores {control.ratio:.2f} times its {kind} version, and perhaps "
                f"only {control.ratio_ci[0]:.2f} {requirement}"
            )
    if measured.history_ratio is None or measured.history_ratio < limits.control_ratio:
        return (
            "the prior does not use the past, since another text's history gives "
            f"{measured.history_ratio or 0:.2f} times the PHi {requirement}"
        )
    return None


def _describe_usable_layer(measured: Measurements, limits: Limits) -> str:
    shuffled_ratio, repeated_ratio = (measured.controls[kind].ratio for kind in GATING_CONTROLS)
    reason = (
        f"The model is intact (loss {measured.loss_delta:+.3f} nats), and held-out text scores "
        f"{shuffled_ratio:.2f} times its shuffled and {repeated_ratio:.2f} times its repeated "
        "version."
    )
    higher_controls = [
        kind
        for kind, control in measured.controls.items()
        if control.ratio is not None and control.ratio < 1
    ]
    if higher_controls:
        reason += f" But it scores below these controls: {', '.join(higher_controls)}."
    warning_ratio = limits.control_ratio + CONTROL_RATIO_WARNING_MARGIN
    if any(low < warning_ratio for low, _ in _list_gating_intervals(measured)):
        reason += " It passes a control narrowly, and another seed's layer may not."
    return reason


def _suggest_budget(measured: Measurements) -> str:
    return (
        " The layer was still improving, so raise the budget." if measured.still_improving else ""
    )


def _suggest_fix(verdict: Verdict, measured: Measurements, limits: Limits) -> str:
    """Sentences to append to the reason, each with a leading space."""
    if verdict == "diverged":
        return " Try `precision` fp32."
    if verdict != "degraded":
        return ""
    if has_excess_output_drift(measured, limits):
        advice = " It adapts the model to this corpus: use text that the model already suits."
    else:
        advice = _suggest_budget(measured)
    if _are_estimates_within_limits(measured, limits):
        advice += (
            f" The interval rests on {measured.heldout_windows} held-out windows; a larger budget "
            "reads more, if the corpus has them."
        )
    if outlier_share := measured.spike_share:
        advice += f" Huge activations, which the layer clips, hit {outlier_share:.2%} of tokens."
    return advice
