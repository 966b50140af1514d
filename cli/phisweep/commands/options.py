"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from phi_core.schemas import choices

JobId = Annotated[str, Argument(metavar="ID", help="The id of a job of any kind.")]
AsJson = Annotated[bool, Option("--json", help="Print only the REST resource, as JSON.")]
TextColumn = Annotated[str | None, Option(help="The column with the text, if it is not `text`.")]
Encoding = Annotated[str | None, Option(help="The encoding of the files, if it is not UTF-8.")]
Device = Annotated[
    str | None,
    Option(help="cpu, cuda:N, or spread (over all GPUs). Default: CUDA if it is available."),
]
Model = Annotated[str, Argument(help="A Hugging Face causal language model, by name or directory.")]
Revision = Annotated[str | None, Option(help="Branch, tag or commit of the model.")]
Precision = Annotated[choices.RequestedPrecision, Option(help="Floating-point type of the model.")]
Seed = Annotated[int | None, Option(help=f"Random seed. Default: {choices.DEFAULT_SEED}.")]
Name = Annotated[str | None, Option(help="A display name for the job.")]
Detach = Annotated[bool, Option("--detach", help="Queue the job and return without waiting.")]
SweepId = Annotated[str, Argument(help="The sweep that trained the layer.")]
Layer = Annotated[int | None, Option(help="Layer index. Default: the recommended layer.")]
AllowFlagged = Annotated[
    bool, Option("--allow-flagged", help="Allow a layer whose verdict is not usable.")
]
