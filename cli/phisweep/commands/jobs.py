"""Commands that read or change stored jobs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

import phisweep
from phi_core.errors import InputError
from phisweep.commands.options import AsJson, JobId

app = Typer()


@app.command("list")
def list_jobs(
    kind: Annotated[
        str, Argument(help="The kind of job in the plural, such as studies.")
    ] = "sweeps",
    limit: Annotated[int, Option(min=1, max=200, help="Maximum number of jobs.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the newest jobs of one kind."""
    from phisweep import display
    from phisweep.client import get_job_kind

    # A `Literal` annotation would import the registry, and so pydantic, for `--help`.
    try:
        job_kind = get_job_kind(kind)
    except InputError as error:
        raise BadParameter(str(error)) from None
    with phisweep.Client() as client:
        display.print_jobs(job_kind, client.list_jobs(kind, limit), as_json=as_json)


@app.command("show")
def show_job(
    job_id: JobId,
    wait: Annotated[bool, Option("--wait", help="Follow the job until it ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a job and its results."""
    from phisweep import display
    from phisweep.follow import follow_job

    with phisweep.Client() as client:
        if wait:
            follow_job(client, client.job(job_id), as_json=as_json, cancel_on_interrupt=False)
        else:
            display.print_job(client.job(job_id), as_json=as_json)


@app.command("cancel")
def cancel_job(job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job. Its finished layers are kept."""
    from phisweep import display

    with phisweep.Client() as client:
        display.print_job(client.cancel(client.job(job_id)), as_json=as_json)


@app.command("retry")
def retry_job(job_id: JobId, as_json: AsJson = False) -> None:
    """Requeue a job's failed or cancelled tasks, and wait for it."""
    from phisweep.follow import follow_job

    with phisweep.Client() as client:
        follow_job(client, client.retry(client.job(job_id)), as_json=as_json)


@app.command("delete")
def delete_job(job_id: JobId) -> None:
    """Delete a finished job and its files."""
    with phisweep.Client() as client:
        client.delete(client.job(job_id))
    print(f"Deleted {job_id}.")


@app.command("export")
def export_job(
    job_id: JobId,
    output_directory: Annotated[
        Path | None, Option("--out", help="Output directory. Default: phisweep-ID.")
    ] = None,
    layer_indices: Annotated[
        list[int] | None,
        Option("--layer", help="Instrument to include; repeatable. Default: recommended."),
    ] = None,
) -> None:
    """Write a job as JSON and CSV, with a sweep's report and instrument."""
    from phi_common.resources import Sweep
    from phisweep.client import ExportFormat

    with phisweep.Client() as client:
        job = client.job(job_id)
        output_directory = output_directory or Path(f"phisweep-{job.id}")
        file_formats: list[ExportFormat] = ["json", "csv"]
        if isinstance(job, Sweep):
            file_formats.append("html")
            if not layer_indices and job.recommended_layer is not None:
                layer_indices = [job.recommended_layer]
        elif layer_indices:
            raise InputError(f"--layer requires a sweep, but job {job_id} is a {job.kind}.")
        for file_format in file_formats:
            content = client.export(job, file_format)
            output_directory.mkdir(parents=True, exist_ok=True)
            output_path = output_directory / f"{job.kind}.{file_format}"
            output_path.write_bytes(content)
            print(output_path)
        for layer_index in layer_indices or []:
            instrument_directory = output_directory / f"layer-{layer_index}"
            client.download_instrument(job.id, layer_index, instrument_directory)
            print(instrument_directory)


@app.command("bands")
def list_bands(
    search: Annotated[str, Argument(help="Part of a model or corpus name.")] = "",
    as_json: AsJson = False,
) -> None:
    """List the usable bands of every model that has been swept."""
    from phisweep.display.sweeps import print_bands

    with phisweep.Client() as client:
        print_bands(client.bands(search), as_json=as_json)
