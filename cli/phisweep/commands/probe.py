"""The `probe` and `answers` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import phisweep
from phi_core.schemas import choices
from phisweep.commands.inputs import allow_model_directory, drop_unset_options, load_texts
from phisweep.commands.options import (
    AsJson,
    Detach,
    Encoding,
    Model,
    Name,
    Precision,
    Revision,
    Seed,
    TextColumn,
)

app = Typer()


_DEFAULT_DEPTHS = ",".join(map(str, choices.DEFAULT_PROBE_DEPTHS))


@app.command("probe")
def run_probe(
    model: Model,
    depths: Annotated[
        str | None, Option(help=f"Steps in a task, such as 1-3. Default: {_DEFAULT_DEPTHS}.")
    ] = None,
    budget: Annotated[
        choices.ProbeBudget, Option(help="Task counts. quick gives preliminary results.")
    ] = choices.DEFAULT_BUDGET,
    texts: Annotated[
        Path | None, Option(help="Labelled texts to probe, instead of generated tasks.")
    ] = None,
    label: Annotated[
        str | None,
        Option(help=f"The column of --texts to predict. Default: {choices.DEFAULT_PROBE_LABEL}."),
    ] = None,
    seed: Seed = None,
    seeds: Annotated[int | None, Option(help="Number of pooled runs, each on new tasks.")] = None,
    train_tasks: Annotated[int | None, Option(help="Number of training tasks.")] = None,
    test_tasks: Annotated[int | None, Option(help="Number of test tasks.")] = None,
    answered_tasks: Annotated[int | None, Option(help="Test tasks answered in every arm.")] = None,
    samples: Annotated[
        int | None, Option(help=f"The k of coverage@k. Default: {choices.DEFAULT_PROBE_SAMPLES}.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="Maximum tokens per answer.")] = None,
    precision: Precision = choices.DEFAULT_PRECISION,
    revision: Revision = None,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    name: Name = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Fit a linear probe at every layer, and test its prediction as a hint."""
    from phisweep.follow import launch_job

    spec_fields = {
        "model": allow_model_directory(model),
        "depths": depths,
        "budget": budget,
        "texts": texts and load_texts(texts, text_column, encoding),
        "label": label,
        "seed": seed,
        "seeds": seeds,
        "train_tasks": train_tasks,
        "test_tasks": test_tasks,
        "answered_tasks": answered_tasks,
        "samples": samples,
        "max_tokens": max_tokens,
        "precision": precision,
        "revision": revision,
        "name": name,
    }
    launch_job(
        lambda client: client.submit_probe(**drop_unset_options(spec_fields)),
        detach=detach,
        as_json=as_json,
    )


@app.command("answers")
def list_answers(
    probe_id: Annotated[str, Argument(help="A probe sweep that has succeeded.")],
    depth: Annotated[int | None, Option(help="Only this depth.")] = None,
    task: Annotated[int | None, Option(help="Only this task.")] = None,
    arm: Annotated[str | None, Option(help="Only this arm.")] = None,
    grade: Annotated[str | None, Option(help="Only this grade, such as passed.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Print a probe's prompts and answers."""
    from phisweep.display.probes import print_answers

    with phisweep.Client() as client:
        answers = client.answers(probe_id, depth=depth, task=task, arm=arm, grade=grade)
        print_answers(answers, as_json=as_json)
