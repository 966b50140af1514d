"""The manual's examples run as written, but with a tiny model and small sizes."""

import csv
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.servers import require_executable

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "docs/interfaces.md", "docs/studies.md", "docs/probes.md", "docs/access.md")
EXAMPLES = [
    pytest.param(language, code, id=f"{page}-{index}")
    for page in PAGES
    for index, (language, code) in enumerate(
        re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    )
    if not code.startswith("make ")
]
MODEL_NAME_PATTERN = r"HuggingFaceTB/SmolLM2-135M(?:-Instruct)?|distilgpt2"
SWEEP_OPTIONS = tiny.SWEEP | {
    "steps": 100,
    "kl_weight": 0.01,
    "layers": [1],
    "limits": tiny.LOOSE_LIMITS,
}
PYTHON_SUBSTITUTIONS = {
    r"(\.sweep\(.*), layers=.*\)": rf"\1, **{SWEEP_OPTIONS})",
    r'(\.probe\(.*), budget="quick"\)': rf"\1, **{tiny.PROBE})",
}


@dataclass(frozen=True)
class ExampleWorkspace:
    """The files that the examples read, and the regex substitutions for their model and job ids."""

    directory: Path
    substitutions: dict[str, str]


def format_flags(options):
    """Format `options` as shell flags, each preceded by a space."""
    flags = []
    for name, value in options.items():
        argument = json.dumps(value) if isinstance(value, dict) else str(value).strip("[]")
        flags.append(f" --{name.replace('_', '-')} '{argument}'")
    return "".join(flags)


def build_shell_substitutions(service):
    """Return regex substitutions that shrink a shell example's jobs and point it at `service`."""
    return {
        r"(?m)^(source|phisweep serve).*$": "",
        r"(phisweep sweep.*)": rf"\1{format_flags(SWEEP_OPTIONS)}",
        r"(phisweep probe.*--budget.*)": rf"\1{format_flags(tiny.PROBE)}",
        r"(study automata.*)": r"\1 --steps 1",
        r"(study (automata|complexity).*)": r"\1 --automata 20",
        r"curl ": "curl --fail --noproxy 127.0.0.1 ",
        r'"layers": \[.*\]': '"layers": [0], "steps": 1, "context": 32',
        r"http://127.0.0.1:8000": service.url,
        r"~/\.phisweep": str(service.home),
    }


def write_example_inputs(directory):
    rows = [
        {"text": text, "level": index % 5, "group": index // 3, "correct": index % 3 == 0}
        for index, text in enumerate(tiny.make_documents(45))
    ]
    for name in ("answers", "problems", "code"):
        (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with (directory / "labelled.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "topic"])
        writer.writerows([row["text"], row["level"]] for row in rows)
    (directory / "book.txt").write_text("\n\n".join(tiny.make_documents()))


@pytest.fixture(scope="module")
def example_workspace(tmp_path_factory, client, long_model_directory):
    directory = tmp_path_factory.mktemp("examples")
    model_name = str(long_model_directory)
    write_example_inputs(directory)
    (directory / "my-texts").mkdir()
    corpus = client.upload(tiny.write_corpus(directory / "my-texts" / "texts.jsonl"))
    sweep = client.sweep(model_name, corpus=corpus.id, **SWEEP_OPTIONS)
    client.download_instrument(sweep.id, sweep.recommended_layer, directory / "instrument")
    probe = client.probe(model_name, depths=[1], **tiny.PROBE)
    substitutions = {MODEL_NAME_PATTERN: model_name, "SWEEP_ID": sweep.id, "PROBE_ID": probe.id}
    return ExampleWorkspace(directory, substitutions)


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_documentation_example_runs(
    language, code, example_workspace, service, client, monkeypatch
):
    if "curl " in code:
        require_executable("curl")
    substitutions = (
        PYTHON_SUBSTITUTIONS if language == "python" else build_shell_substitutions(service)
    )
    for pattern, replacement in (substitutions | example_workspace.substitutions).items():
        code = re.sub(pattern, replacement, code)
    if language == "python":
        monkeypatch.chdir(example_workspace.directory)
        monkeypatch.setenv("PHISWEEP_HOME", str(service.home))
        exec(code, {})
    else:
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = service.env | {"PATH": search_path}
        subprocess.run(
            ["sh", "-ec", code], cwd=example_workspace.directory, env=environment, check=True
        )
    for sweep in client.list_jobs("sweeps", 1).items:
        assert client.wait(client.get(sweep.id)).status == "succeeded"


def test_documentation_links_resolve():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
