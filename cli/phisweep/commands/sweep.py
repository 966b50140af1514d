"""The `sweep` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from phi_core.errors import InputError
from phi_core.schemas import choices
from phisweep.commands.inputs import allow_model_directory, drop_unset_options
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

if TYPE_CHECKING:
    from phi_core.schemas.sweep_specs import SweepSpec

app = Typer()


def _print_plan(spec: "SweepSpec", gpu_memory_gib: float | None, *, as_json: bool) -> None:
    from phi_common.settings import Settings
    from phi_core.sweeps.dry_run import plan_dry_run
    from phisweep.display.plans import print_dry_run

    settings = Settings()
    dry_run = plan_dry_run(
        spec, settings.model_dirs, gpu_memory_gib, settings.cache_bytes, settings.max_group_size
    )
    if as_json:
        print(dry_run.model_dump_json())
    else:
        print_dry_run(dry_run)


@app.command("sweep")
def run_sweep(
    model: Model,
    corpus: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A file, directory or hf:NAME; repeatable. Default: built in."),
    ] = None,
    corpus_id: Annotated[str | None, Option(help="The id of an uploaded corpus.")] = None,
    layers: Annotated[
        str | None, Option(help="Layer indices such as 0-5,9, or auto. Default: all.")
    ] = None,
    budget: Annotated[
        choices.Budget, Option(help="Training budget. quick gives preliminary verdicts.")
    ] = choices.DEFAULT_BUDGET,
    recipe: Annotated[
        choices.RecipeName, Option(help="Architecture and training of the PHi layer.")
    ] = choices.DEFAULT_RECIPE,
    steps: Annotated[int | None, Option(help="Training steps. Overrides the budget.")] = None,
    kl_weight: Annotated[
        float | None, Option(help=f"Weight of the KL term. Default: {choices.DEFAULT_KL_WEIGHT:g}.")
    ] = None,
    seed: Seed = None,
    seeds: Annotated[int | None, Option(help="Number of seeds to train at each layer.")] = None,
    context: Annotated[
        int | None, Option(help=f"Tokens per window. Default: {choices.DEFAULT_CONTEXT}.")
    ] = None,
    precision: Precision = choices.DEFAULT_PRECISION,
    revision: Revision = None,
    limits: Annotated[
        str | None, Option(help='Thresholds of the verdicts, as in {"loss_delta": 0.05}.')
    ] = None,
    name: Name = None,
    weight: Annotated[
        list[float] | None, Option(help="Sampling weight of each --corpus, in the same order.")
    ] = None,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan, memory and FLOPs. Downloads no weights.")
    ] = False,
    gpu_memory: Annotated[
        float | None,
        Option(min=1, metavar="GIB", help="With --dry-run: plan for a GPU of this size."),
    ] = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Train and evaluate a PHi layer at each depth of a model."""
    from phi_common.resources import AnyJob
    from phi_core.schemas.sweep_specs import Limits, SweepSpec
    from phisweep import display
    from phisweep.client import Client
    from phisweep.follow import launch_job

    if corpus and corpus_id:
        raise InputError("--corpus and --corpus-id are mutually exclusive.")
    if not corpus and (weight or text_column or encoding):
        raise InputError("--weight, --text-column and --encoding require --corpus.")
    if gpu_memory and not dry_run:
        raise InputError("--gpu-memory applies to --dry-run only.")
    spec_fields = {
        "corpus": corpus_id,
        "limits": limits and Limits.model_validate_json(limits),
        "layers": layers,
        "budget": budget,
        "recipe": recipe,
        "steps": steps,
        "kl_weight": kl_weight,
        "seed": seed,
        "seeds": seeds,
        "context": context,
        "precision": precision,
        "revision": revision,
        "name": name,
        "model": allow_model_directory(model),
    }
    spec = SweepSpec(**drop_unset_options(spec_fields))
    if dry_run:
        return _print_plan(spec, gpu_memory, as_json=as_json)
    options = spec.model_dump(exclude_unset=True)

    def submit_sweep(client: Client) -> AnyJob:
        if corpus:
            uploaded_corpus = client.upload(
                *corpus, weights=weight or (), text_column=text_column, encoding=encoding
            )
            display.print_corpus(uploaded_corpus)
            options["corpus"] = uploaded_corpus.id
        return client.submit(**options)

    launch_job(submit_sweep, detach=detach, as_json=as_json)
