"""The `phisweep` command, in subprocesses and, where the process is irrelevant, in this one."""

import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from phi_common.resources import JOB_KINDS, Page
from phisweep import display
from phisweep.main import app
from tests.support.servers import Service, wait_until

TINY_SWEEP_ARGUMENTS = ["--budget", "quick", "--context", "32", "--steps", "4"]


@pytest.fixture
def invoke_command(tmp_path, monkeypatch):
    """A function that runs the command in this process, and returns its successful result."""
    monkeypatch.setenv("PHISWEEP_HOME", str(tmp_path))
    monkeypatch.setenv("PHISWEEP_MODEL_DIRS", "")  # So that the command's change is undone.

    def invoke(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result

    return invoke


def list_imported_modules(modules):
    """Return the names in `sys.modules` after a new interpreter imports `modules`."""
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_sweep_starts_and_stops_an_on_demand_service(tmp_path, model_directory, corpus_file):
    service = Service(tmp_path)
    options = ["--corpus", corpus_file, "--layers", "0-1", *TINY_SWEEP_ARGUMENTS, "--json"]
    result = service.run("sweep", model_directory, *options)
    assert result.returncode == 0, result.stderr
    sweep = json.loads(result.stdout)
    assert [layer["layer"] for layer in sweep["layers"]] == [0, 1]
    assert sweep["id"] in result.stderr
    assert not (tmp_path / "service.json").exists()
    assert json.loads(service.run("show", sweep["id"], "--json").stdout) == sweep


def test_dry_run_prints_the_plan_as_json_without_a_service(
    invoke_command, model_directory, tmp_path
):
    options = ["--layers", "0-1", *TINY_SWEEP_ARGUMENTS, "--dry-run", "--gpu-memory", 24, "--json"]
    dry_run = json.loads(invoke_command("sweep", model_directory, *options).stdout)
    assert dry_run["device"] == "a 24 GiB GPU"
    assert (dry_run["plan"]["steps"], dry_run["plan"]["context"]) == (4, 32)
    assert [group["layers"] for group in dry_run["groups"]] == [[0, 1]]
    assert 0 < dry_run["weight_bytes"] < dry_run["peak_bytes"] < dry_run["available_bytes"]
    assert list(tmp_path.iterdir()) == []


def test_commands_use_the_service_of_the_home_directory(
    invoke_command, service, completed_sweep, tmp_path, monkeypatch
):
    monkeypatch.setenv("PHISWEEP_HOME", str(service.home))
    details = invoke_command("show", completed_sweep.id).stdout
    assert "Usable band: none" in details and completed_sweep.layers[0].reason in details
    assert completed_sweep.id in invoke_command("list", "--limit", 200).stdout
    bands = json.loads(invoke_command("bands", "--json").stdout)["items"]
    assert completed_sweep.spec.model in [row["model"] for row in bands]

    texts_path = tmp_path / "texts.csv"
    texts_path.write_text("Text;group\n[bold]one[/];7\n;\n")
    result = invoke_command(
        "score", completed_sweep.id, texts_path, "--layer", 1, "--allow-flagged"
    )
    assert "[bold]one[/]" in result.stdout and "Skipped 1" in result.stderr
    assert completed_sweep.id in invoke_command("list", "scorings").stdout

    invoke_command("export", completed_sweep.id, "--out", tmp_path / "out", "--layer", 2)
    exported_files = {path.name for path in (tmp_path / "out").rglob("*.*")}
    assert exported_files == {
        "sweep.json",
        "sweep.csv",
        "sweep.html",
        "instrument.json",
        "layer.safetensors",
    }


@pytest.mark.parametrize("kind", JOB_KINDS.values(), ids=JOB_KINDS)
def test_an_empty_job_list_suggests_a_command(kind, capsys):
    display.print_jobs(kind, Page(items=[], next=None), as_json=False)
    assert capsys.readouterr().out.startswith(f"No {kind.plural} yet. Try: phisweep ")


def test_list_rejects_an_unknown_job_kind():
    result = CliRunner().invoke(app, ["list", "sweep"])
    assert result.exit_code == 2
    assert "is 'sweep'; expected one of sweeps, scorings, studies, probes" in result.stderr


def test_errors_are_one_line_that_names_the_cause(service, model_directory):
    for arguments, expected_cause in (
        (["sweep", "any", "--layers", "x"], "layers"),
        (["sweep", "any", "--corpus", "missing.txt"], "missing.txt"),
        (["show", "0123"], "no job"),
        (["serve", "--port", 0], "already running"),
    ):
        result = service.run(*arguments)
        assert result.returncode == 1
        assert expected_cause in result.stderr and result.stderr.count("\n") == 1
    result = service.run("sweep", model_directory, "--layers", 9)
    assert result.returncode == 1 and "out of range" in result.stderr


def test_sigint_cancels_the_sweep(service, client, model_directory):
    command = service.build_command(
        "sweep", model_directory, *TINY_SWEEP_ARGUMENTS, "--steps", 200_000
    )
    # A shell's background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, env=service.env, stderr=subprocess.PIPE, text=True) as process:
        sweep_id = process.stderr.readline().split()[-1]
        wait_until(lambda: client.get(sweep_id).status == "running")
        process.send_signal(signal.SIGINT)
        assert "phisweep retry" in process.stderr.read()
    assert (process.returncode, client.get(sweep_id).status) == (130, "cancelled")


def test_the_command_module_does_not_import_pydantic_or_httpx():
    assert {"pydantic", "httpx", "sqlalchemy", "torch"}.isdisjoint(
        list_imported_modules(["phisweep.main"])
    )


def test_the_api_the_client_and_the_worker_parent_do_not_import_torch():
    modules = [
        "phisweep.client",
        "phisweep.follow",
        "phisweep.serve",
        "phi_core.data.corpus.readers",
    ]
    assert "torch" not in list_imported_modules(modules)
