"""The `score` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from phi_core.schemas import choices
from phisweep.commands.inputs import load_texts
from phisweep.commands.options import (
    AllowFlagged,
    AsJson,
    Detach,
    Encoding,
    Layer,
    SweepId,
    TextColumn,
)

app = Typer()


@app.command("score")
def run_scoring(
    sweep_id: SweepId,
    file: Annotated[Path, Argument(help="Texts, in any corpus file format.")],
    layer: Layer = None,
    allow_flagged: AllowFlagged = False,
    tokens: Annotated[
        bool, Option(help="Include per-token PHi and loss.")
    ] = choices.DEFAULT_INCLUDE_TOKENS,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Compute the PHi and next-token loss of each text in a file."""
    from phisweep.follow import launch_job

    texts = load_texts(file, text_column, encoding)
    launch_job(
        lambda client: client.submit_scoring(
            sweep_id, texts, layer=layer, allow_flagged=allow_flagged, tokens=tokens
        ),
        detach=detach,
        as_json=as_json,
    )
