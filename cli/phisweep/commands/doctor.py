"""The `doctor` command."""

from typer import Exit, Typer

from phisweep.commands.options import Device

app = Typer()


@app.command("doctor")
def run_doctor(device: Device = None) -> None:
    """Sweep a small model through a worker on this device, and compare it with the CPU."""
    from phisweep.doctor import check_device

    if not check_device(device):
        raise Exit(1)
