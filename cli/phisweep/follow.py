"""Show a job's progress on standard error until it ends."""

from collections.abc import Callable

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from phi_common.resources import AnyJob, Sweep
from phi_core.errors import InputError
from phisweep.client import Client
from phisweep.display import print_job
from phisweep.display.terminal import format_duration, print_stderr, stderr_console

INTERRUPTED_EXIT_CODE = 130


def _describe_activity(job: AnyJob) -> str:
    if job.waiting:
        return job.waiting
    activity: str = job.status
    if isinstance(job, Sweep):
        running_layers = [str(result.layer) for result in job.layers if result.status == "running"]
        if not running_layers:
            return "preparing"
        activity = f"layer {', '.join(running_layers)}"
    if job.seconds_left is None:
        return activity
    return f"{activity}, about {format_duration(job.seconds_left)} left"


def _wait_with_progress_bar(client: Client, job: AnyJob) -> AnyJob:
    """Return the finished job, printing each verdict of a sweep as it arrives."""
    progress_bar = Progress(
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=stderr_console,
        transient=True,
        disable=not stderr_console.is_terminal,
    )
    task_id = progress_bar.add_task("", total=1)
    reported_layers: set[int] = set()

    def on_update(state: AnyJob) -> None:
        progress_bar.update(
            task_id, completed=state.progress, description=_describe_activity(state)
        )
        if not isinstance(state, Sweep):
            return
        for result in state.layers:
            if result.verdict and result.layer not in reported_layers:
                reported_layers.add(result.layer)
                print_stderr(f"Layer {result.layer}: {result.verdict}")

    with progress_bar:
        return client.wait(job, on_update)


def follow_job(
    client: Client, job: AnyJob, *, as_json: bool, cancel_on_interrupt: bool = True
) -> None:
    """Wait for `job` to end, and print it.

    Raises `typer.Exit` with code 1 if the job did not succeed, or 130 after Ctrl-C.
    """
    print_stderr(f"{job.kind.capitalize()} {job.id}")
    try:
        job = _wait_with_progress_bar(client, job)
    except KeyboardInterrupt:
        if cancel_on_interrupt:
            client.cancel(job)
            print_stderr(f"Cancelled. `phisweep retry {job.id}` resumes the job.")
        raise typer.Exit(INTERRUPTED_EXIT_CODE) from None
    print_job(job, as_json=as_json)
    if job.status != "succeeded":
        raise typer.Exit(1)


def launch_job(submit: Callable[[Client], AnyJob], *, detach: bool, as_json: bool) -> None:
    """Create a job with `submit`, then follow it or, with `detach`, print it as queued.

    Raises `InputError` for `detach` with an on-demand service, which would stop with the command.
    """
    with Client() as client:
        if detach and client.temporary:
            raise InputError("--detach needs a running service. Start `phisweep serve`.")
        job = submit(client)
        if detach:
            print_job(job, as_json=as_json)
        else:
            follow_job(client, job, as_json=as_json)
