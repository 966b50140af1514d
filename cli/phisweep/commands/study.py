"""The `study` commands, one for each kind of study."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from phi_core.schemas import choices
from phisweep.commands.inputs import drop_unset_options, load_texts
from phisweep.commands.options import (
    AllowFlagged,
    AsJson,
    Detach,
    Encoding,
    Layer,
    Name,
    Seed,
    SweepId,
    TextColumn,
)

app = Typer(name="study", help="Compare PHi with a known ground truth.", no_args_is_help=True)

UsableLayers = Annotated[
    str | None,
    Option("--layers", "--layer", help="Layer indices such as 0-5,9. Default: all usable layers."),
]


def _launch_study(kind: str, *, detach: bool, as_json: bool, **options: Any) -> None:
    from phisweep.follow import launch_job

    launch_job(
        lambda client: client.submit_study(kind, **drop_unset_options(options)),
        detach=detach,
        as_json=as_json,
    )


@app.command("automata")
def run_automata_study(
    architecture: Annotated[
        choices.Architecture, Option(help="Architecture of the model.")
    ] = choices.DEFAULT_ARCHITECTURE,
    preset: Annotated[
        choices.PresetName, Option(help="Model and training size. paper needs a GPU.")
    ] = choices.DEFAULT_PRESET,
    layers: Annotated[
        str | None, Option(help="Blocks that the PHi layer follows. Default: the preset's.")
    ] = None,
    steps: Annotated[int | None, Option(help="Training steps. Overrides the preset.")] = None,
    kl_weight: Annotated[
        float | None, Option(help="Weight of the KL term. Default: the preset's.")
    ] = None,
    contrastive: Annotated[
        float | None, Option(help="Weight of the contrastive loss that prevents collapse.")
    ] = None,
    automata: Annotated[int | None, Option(help="Number of held-out automata.")] = None,
    seed: Seed = None,
    name: Name = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Train a model with its PHi layer on four tasks of known complexity."""
    _launch_study(
        "automata",
        architecture=architecture,
        preset=preset,
        layers=layers,
        steps=steps,
        kl_weight=kl_weight,
        contrastive=contrastive,
        automata=automata,
        seed=seed,
        name=name,
        detach=detach,
        as_json=as_json,
    )


@app.command("complexity")
def run_complexity_study(
    sweep_id: SweepId,
    layers: UsableLayers = None,
    automata: Annotated[
        int | None,
        Option(help=f"Number of automata. Default: {choices.DEFAULT_COMPLEXITY_AUTOMATA}."),
    ] = None,
    seed: Seed = None,
    allow_flagged: AllowFlagged = False,
    name: Name = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Correlate a sweep's PHi with the description length of automata."""
    _launch_study(
        "complexity",
        sweep=sweep_id,
        layers=layers,
        automata=automata,
        seed=seed,
        allow_flagged=allow_flagged,
        name=name,
        detach=detach,
        as_json=as_json,
    )


@app.command("difficulty")
def run_difficulty_study(
    sweep_id: SweepId,
    file: Annotated[Path, Argument(help="Texts, each with a number and an optional prompt.")],
    label: Annotated[
        str, Option(help="The column with the numeric label.")
    ] = choices.DEFAULT_DIFFICULTY_LABEL,
    layers: UsableLayers = None,
    allow_flagged: AllowFlagged = False,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    name: Name = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Correlate PHi with a numeric label, controlling for loss and length."""
    texts = load_texts(file, text_column, encoding)
    _launch_study(
        "difficulty",
        sweep=sweep_id,
        texts=texts,
        label=label,
        layers=layers,
        allow_flagged=allow_flagged,
        name=name,
        detach=detach,
        as_json=as_json,
    )


@app.command("selection")
def run_selection_study(
    sweep_id: SweepId,
    file: Annotated[Path, Argument(help="Answers, with the columns group and correct.")],
    layer: Layer = None,
    samples: Annotated[
        int | None,
        Option(help="Sample this many answers to each prompt; the file's are references."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(help=f"Maximum tokens per answer. Default: {choices.DEFAULT_SELECTION_MAX_TOKENS}."),
    ] = None,
    seed: Seed = None,
    allow_flagged: AllowFlagged = False,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    name: Name = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Measure how often PHi, loss and length select the correct answer of a pair."""
    texts = load_texts(file, text_column, encoding)
    _launch_study(
        "selection",
        sweep=sweep_id,
        texts=texts,
        layer=layer,
        samples=samples,
        max_tokens=max_tokens,
        seed=seed,
        allow_flagged=allow_flagged,
        name=name,
        detach=detach,
        as_json=as_json,
    )
