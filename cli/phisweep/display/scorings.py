"""Print scorings."""

from collections.abc import Sequence

from phi_common.resources import Scoring, ScoringSummary
from phi_core.schemas.scoring_results import ScoredText, describe_unseen_prompts
from phisweep.display.terminal import (
    format_number,
    print_stdout,
    print_table,
    strip_control_characters,
)

EXAMPLE_COMMAND = "phisweep score SWEEP_ID FILE"

_PREVIEW_CHARS = 40


def _format_preview(result: ScoredText) -> str:
    return "".join(token.text for token in result.tokens[:_PREVIEW_CHARS])[:_PREVIEW_CHARS]


def _print_scores(results: list[ScoredText]) -> None:
    columns = {
        "source_file": [result.source_file or "" for result in results],
        "row_index": [format_number(result.row_index, "d") for result in results],
        "PHi": [format_number(result.phi, ".1f") for result in results],
        "percentile": [format_number(result.percentile, ".0f") for result in results],
        "loss": [format_number(result.loss, ".2f") for result in results],
        "tokens": [str(result.n_tokens) for result in results],
        "unseen": [str(result.unseen_prompt_tokens or "") for result in results],
    }
    # Laying out thousands of rows as a rich table takes seconds.
    aligned_columns = []
    for header, cells in columns.items():
        if any(cells):
            width = max(map(len, [header, *cells]))
            aligned_columns.append([cell.rjust(width) for cell in (header, *cells)])
    previews = map(_format_preview, results)
    for row in zip(*aligned_columns, ["text", *previews], strict=True):
        print(strip_control_characters("  ".join(row)))


def print_details(scoring: Scoring) -> None:
    print_stdout(
        f"Scoring {scoring.id} with layer {scoring.layer} ({scoring.verdict}): {scoring.status}"
    )
    if scoring.results:
        _print_scores(scoring.results)
        unseen_counts = [result.unseen_prompt_tokens or 0 for result in scoring.results]
        if truncation_notice := describe_unseen_prompts(unseen_counts):
            print_stdout(truncation_notice)


def print_summaries(scorings: Sequence[ScoringSummary]) -> None:
    rows = (
        (job.id, job.spec.sweep, job.layer, job.texts, job.status, job.owner) for job in scorings
    )
    print_table(("id", "sweep", "layer", "texts", "status", "owner"), rows)
