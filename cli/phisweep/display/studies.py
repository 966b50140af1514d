"""Print studies."""

from collections.abc import Sequence

from phi_common.resources import Study, StudySummary
from phi_core.schemas.study_results import (
    AutomataResult,
    LayerComplexity,
    LayerDifficulty,
    SelectionResult,
)
from phisweep.display.terminal import format_number, format_with_interval, print_stdout, print_table

EXAMPLE_COMMAND = "phisweep study automata"


def _print_automata_result(result: AutomataResult) -> None:
    for layer_result in result.layers:
        print_stdout(f"Layer {layer_result.layer}, {layer_result.verdict}: {layer_result.reason}")
        rows = (
            (
                name,
                format_with_interval(task, "phi"),
                format_with_interval(task, "loss"),
                format_number(task.twin_loss, ".2f"),
            )
            for name, task in layer_result.tasks.items()
        )
        print_table(("task", "PHi", "loss", "baseline loss"), rows)
        partial_r = format_with_interval(layer_result.complexity, "partial_r", "+.2f")
        print_stdout(f"Partial r with description length: {partial_r}")


def _print_correlations(layers: Sequence[LayerComplexity | LayerDifficulty]) -> None:
    field_names = "r", "partial_r", "partial_r_given_length"
    rows = (
        (
            result.layer,
            result.verdict,
            *(format_with_interval(result, name, "+.2f") for name in field_names),
        )
        for result in layers
    )
    print_table(("layer", "verdict", "r", "given loss", "given loss and length"), rows)


def _print_selection_result(result: SelectionResult) -> None:
    rows = (
        (
            rule,
            format_with_interval(rule_result, "accuracy"),
            format_with_interval(rule_result, "where_loss_is_wrong"),
        )
        for rule, rule_result in result.rules.items()
    )
    misranked_header = f"{result.pairs_where_loss_is_wrong} where loss is wrong"
    print_table(("rule", f"all {result.pairs} pairs", misranked_header), rows)
    print_stdout(f"PHi adds {format_with_interval(result, 'phi_gain', '+.3f')} to loss and length.")
    print_stdout(
        "On pairs where loss is wrong, any metric that correlates with loss scores well. "
        "Evaluate PHi by what it adds to loss and length."
    )


def print_details(study: Study) -> None:
    print_stdout(f"Study {study.id} ({study.spec.kind}): {study.status}")
    if study.result is None:
        return
    if isinstance(study.result, AutomataResult):
        _print_automata_result(study.result)
    elif isinstance(study.result, SelectionResult):
        _print_selection_result(study.result)
    else:
        _print_correlations(study.result.layers)
    print_stdout(study.result.finding)


def print_summaries(studies: Sequence[StudySummary]) -> None:
    rows = (
        (job.id, job.spec.name or job.spec.kind, job.status, job.finding or "", job.owner)
        for job in studies
    )
    print_table(("id", "name", "status", "finding", "owner"), rows)
