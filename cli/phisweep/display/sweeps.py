"""Print sweeps and their bands."""

from collections.abc import Sequence

from rich.text import Text

from phi_common.resources import ModelBands, Page, Sweep, SweepSummary
from phi_core.schemas.provenance import ModelInfo
from phi_core.schemas.sweep_results import Findings, LayerResult
from phisweep.display.terminal import format_number, print_stdout, print_table

EXAMPLE_COMMAND = "phisweep sweep distilgpt2 --budget quick"

_VERDICT_COLORS = {"usable": "green", "uninformative": "yellow", "bypassed": "magenta"}


def _format_bands(findings: Findings) -> str:
    ranges = [str(first) if first == last else f"{first}-{last}" for first, last in findings.bands]
    text = ", ".join(ranges) or "none"
    untested_count = len(findings.untested_in_bands)
    return f"{text} ({untested_count} untested inside)" if untested_count else text


def _format_verdict(result: LayerResult) -> Text:
    """Return the colored verdict or, without one, the status. `*` marks seeds that disagree."""
    marker = "*" if result.seeds_agree is False else ""
    style = _VERDICT_COLORS.get(result.verdict, "red") if result.verdict else "dim"
    return Text(f"{result.verdict or result.status}{marker}", style)


def _build_layer_row(result: LayerResult) -> list[object]:
    interval = "{:+.3f} {:+.3f}".format(*result.loss_delta_ci) if result.loss_delta_ci else ""
    controls = [result.controls.get(kind) for kind in ("shuffled", "repeated")]
    return [
        result.layer,
        _format_verdict(result),
        format_number(result.loss_delta, "+.3f"),
        interval,
        format_number(result.mean_kl, ".1f"),
        *(format_number(control.ratio, ".2f") if control else "" for control in controls),
    ]


def _describe_precision(model: ModelInfo) -> str:
    parts: list[str] = [model.precision]
    if model.quantization:
        parts.append(f"quantization {model.quantization}")
    if adapter := model.adapter:
        parts.append(f"{adapter.type} adapter on {adapter.base_model} @{adapter.base_revision[:7]}")
    return ", ".join(parts)


def print_details(sweep: Sweep) -> None:
    print_stdout(f"Sweep {sweep.id} of {sweep.spec.model}: {sweep.status}")
    if provenance := sweep.provenance:
        print_stdout(
            f"On {provenance.corpus_label}; {sweep.spec.budget} budget, "
            f"{_describe_precision(provenance.model)}; "
            f"baseline loss {format_number(sweep.baseline_loss, '.3f')} nats per token."
        )
        if provenance.plan.limited_by_corpus:
            print_stdout(
                f"The corpus limits the budget to {provenance.plan.train_tokens:,} training tokens."
            )
    if not sweep.layers:
        return
    headers = (
        "layer",
        "verdict",
        "loss delta",
        "95% interval",
        "mean KL",
        "/shuffled",
        "/repeated",
    )
    print_table(headers, map(_build_layer_row, sweep.layers))
    for result in sweep.layers:
        if result.verdict != "usable" and (reason := result.reason or result.error):
            print_stdout(f"Layer {result.layer}: {reason}")
    print_stdout(f"Usable band: {_format_bands(sweep)}")
    if sweep.recommended_layer is not None:
        print_stdout(f"Recommended layer: {sweep.recommended_layer}")
    elif sweep.finished and sweep.advice:
        print_stdout(sweep.advice)


def print_summaries(sweeps: Sequence[SweepSummary]) -> None:
    rows = (
        (
            sweep.id,
            sweep.spec.name or sweep.spec.model,
            sweep.status,
            f"{sweep.progress:.0%}",
            _format_bands(sweep),
            sweep.owner,
        )
        for sweep in sweeps
    )
    print_table(("id", "sweep", "status", "done", "band", "owner"), rows)


def _build_bands_row(model_bands: ModelBands) -> list[str]:
    is_disputed = any(layer.disagreement for layer in model_bands.layers)
    return [
        f"{model_bands.model} @{model_bands.revision[:7]}",
        model_bands.corpus_label,
        f"{model_bands.recipe}, {model_bands.budget}, KL weight {model_bands.kl_weight:g}",
        _format_bands(model_bands) + (", disputed" if is_disputed else ""),
        format_number(model_bands.recommended_layer, "d"),
    ]


def print_bands(bands: list[ModelBands], *, as_json: bool) -> None:
    if as_json:
        print(Page[ModelBands](items=bands, next=None).model_dump_json())
    elif bands:
        print_table(("model", "corpus", "settings", "band", "use"), map(_build_bands_row, bands))
    else:
        print_stdout("No layer has a verdict yet.")
