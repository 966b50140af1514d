"""Check a device end to end: a small sweep through a real worker, against the CPU's result."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import phi_core
from phi_common.owner_token import read_owner_token
from phi_core.data.corpus.builtin import build_builtin_corpus, list_prose_documents
from phi_core.diagnostics.comparison import (
    SWEEP_OPTIONS,
    Comparison,
    compare_scores,
    compare_sweeps,
    save_test_model,
)
from phi_core.diagnostics.throughput import Throughput, measure_throughput
from phi_core.errors import InputError
from phi_core.models.devices import choose_device, describe_device, has_fast_bf16
from phisweep.address import read_address
from phisweep.client import Client, ServiceError
from phisweep.discovery import START_TIMEOUT_SECONDS
from phisweep.display.terminal import format_number, print_stderr, print_stdout, print_table

SCORED_CHARS = 1000


def _describe_driver(device: torch.device) -> str:
    if device.type != "cuda":
        return f"none; CPU instructions {torch.backends.cpu.get_cpu_capability()}"
    driver = "unknown"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        driver = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return f"{driver}; CUDA {torch.version.cuda}"


@contextmanager
def _run_private_service(directory: Path, device_name: str | None) -> Iterator[Client]:
    """A service with one worker. It ignores PHISWEEP_* settings, so it uses no stored data."""
    home, log_path = directory / "home", directory / "service.log"
    environment = {
        name: os.environ[name] for name in os.environ if not name.startswith("PHISWEEP_")
    }
    environment |= {"PHISWEEP_HOME": str(home), "PHISWEEP_MODEL_DIRS": str(directory)}
    command = [sys.executable, "-P", "-m", "phisweep", "serve", "--port", "0"]
    command += ["--device", device_name] if device_name else []
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not (address := read_address(home)):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise InputError(f"The service did not start. {log_path.read_text()[-600:]}")
                time.sleep(0.05)
            with Client(address.url, read_owner_token(home)) as client:
                yield client
        finally:
            process.terminate()


def _compare_with_cpu(client: Client, model_directory: Path, precision: str) -> list[Comparison]:
    queued = client.submit(str(model_directory), precision=precision, **SWEEP_OPTIONS)
    on_cpu = phi_core.sweep(model_directory, device="cpu", precision="fp32", **SWEEP_OPTIONS)
    on_device = client.wait(queued)
    if on_device.status != "succeeded":
        raise ServiceError(f"The worker's sweep has {on_device.status}: {on_device.error}")
    layer_index, text = (
        on_device.layers[-1].layer,
        max(list_prose_documents(), key=len)[:SCORED_CHARS],
    )
    [device_score] = client.score(on_device.id, [text], layer=layer_index, allow_flagged=True)
    instrument_directory = model_directory.with_name("instrument")
    client.download_instrument(on_device.id, layer_index, instrument_directory)
    instrument = phi_core.Instrument.load(instrument_directory, device="cpu")
    [cpu_score] = instrument.score(text, allow_flagged=True)
    return compare_sweeps(on_device, on_cpu.result) + compare_scores(device_score, cpu_score)


def _print_comparisons(comparisons: list[Comparison]) -> None:
    rows = [
        (
            each.quantity,
            *(
                format_number(value, ".4g")
                for value in (each.device_value, each.cpu_value, each.tolerance)
            ),
            "agrees" if each.agrees else "DIFFERS",
        )
        for each in comparisons
    ]
    print_table(["quantity", "worker", "CPU", "tolerance", "result"], rows)


def _print_throughput(throughput: Throughput) -> None:
    shape = throughput.shape
    print_stdout(
        f"Training: {throughput.tokens_per_second:,.0f} tokens a second, in a group of "
        f"{throughput.group_size} on a random model of {shape.num_hidden_layers} blocks of width "
        f"{shape.hidden_size}."
    )
    print_stdout(
        f"That is {throughput.share_of_peak:.0%} of the measured matrix peak of "
        f"{throughput.peak_flops / 1e12:.3g} TFLOP/s."
    )


def check_device(device_name: str | None) -> bool:
    """Print the report of `phisweep doctor`, and return whether the device agrees with the CPU."""
    transformers.logging.disable_progress_bar()
    device, corpus = choose_device(device_name), build_builtin_corpus()
    precision = "bf16" if has_fast_bf16(device) else "fp32"
    print_stdout(f"Device: {describe_device(device)}")
    print_stdout(f"Driver: {_describe_driver(device)}; PyTorch {torch.__version__}")
    print_stdout(f"Precision: {precision}")
    print_stderr("Sweeping a small model through a worker, and on the CPU...")
    with TemporaryDirectory() as name, _run_private_service(Path(name), device_name) as client:
        tokenizer = save_test_model(Path(name) / "model", corpus)
        comparisons = _compare_with_cpu(client, Path(name) / "model", precision)
    _print_comparisons(comparisons)
    _print_throughput(measure_throughput(device, tokenizer, corpus))
    differing = [each.quantity for each in comparisons if not each.agrees]
    if differing:
        print_stdout(
            f"The worker differs from the CPU in {', '.join(differing)}. Do not trust its results."
        )
    else:
        print_stdout("The worker agrees with the CPU.")
    return not differing
