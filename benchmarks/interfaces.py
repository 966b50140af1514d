"""Time each feature through each interface, on a small input and on one ten times the size.

The model is tiny, so the timings show each interface's overhead and how it scales. `in_process` is
the same work without a service. Each job runs once as a warm-up before it is timed.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

import phi_core
from benchmarks.common import build_argument_parser, print_result, time_call
from phi_core.models.loading import ModelLoader
from tests.support import tiny
from tests.support.servers import Service, require_executable, wait_until

FEATURES = ("sweep", "scoring", "difficulty", "selection", "complexity", "automata", "probe")
LAYER_OPTIONS = {"layer": 1, "allow_flagged": True}
JOB_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class InterfaceCalls:
    """Calls that run the same job through each interface. `rest` returns the job's path."""

    rest: Callable[[], str]
    client: Callable[[], object]
    command: Callable[[], object]
    in_process: Callable[[], object]


def run_command(service: Service, *arguments: object, **options: object) -> None:
    """Run `phisweep ARGUMENTS` with `options` as flags. A value of True is a flag on its own."""
    flags: list[object] = []
    for name, value in options.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(value)
    service.run(*arguments, *flags).check_returncode()


class InterfaceBenchmark:
    """A service and a signed-in browser page, with a tiny model, a corpus and a completed sweep."""

    def __init__(self, service: Service, page: Page, directory: Path) -> None:
        self.service = service
        self.page = page
        self.directory = directory
        self.client = service.make_client()
        self.http_client = service.make_http_client()
        self.model_path = str(
            tiny.save_model(
                directory / "model", tiny.make_tokenizer(), max_position_embeddings=1024
            )
        )
        self.model = ModelLoader().load(self.model_path)
        self.corpus_file = tiny.write_corpus(directory / "corpus.jsonl")
        self.corpus_id = self.client.upload(self.corpus_file).id
        self.sweep_id = self.client.sweep(self.model_path, corpus=self.corpus_id, **tiny.SWEEP).id
        self.client.download_instrument(self.sweep_id, 1, directory / "instrument")
        self.instrument = phi_core.Instrument.load(directory / "instrument", self.model)

    def run_rest_job(self, collection: str, body: dict[str, object]) -> str:
        """Post a job to /v1/`collection`, wait until it succeeds, and return its path."""
        job_id = self.http_client.post(f"/v1/{collection}", json=body).json()["id"]
        job_path = f"{collection}/{job_id}"
        wait_until(
            lambda: self.http_client.get(f"/v1/{job_path}").json()["status"] == "succeeded",
            JOB_TIMEOUT_SECONDS,
        )
        return job_path

    def load_page(self, route: str) -> None:
        self.page.goto("about:blank")  # A change of only the URL fragment would not reload.
        self.page.goto(f"{self.service.url}/#/{route}")

    def load_job_page(self, job_path: str) -> None:
        self.load_page(job_path)
        self.page.wait_for_selector(".js-plotly-plot")

    def score_in_dashboard(self, text: str) -> None:
        self.load_page(f"score/{self.sweep_id}")
        self.page.get_by_label("Text", exact=True).fill(text)
        self.page.get_by_label("Allow a flagged layer").check()
        self.page.get_by_role("button", name="Score").click()
        self.page.wait_for_selector(".tokens")

    def build_sweep_calls(self, scale: int) -> InterfaceCalls:
        options = tiny.SWEEP | {"steps": 10 * scale}
        body = {"model": self.model_path, "corpus": self.corpus_id, **options}
        return InterfaceCalls(
            rest=partial(self.run_rest_job, "sweeps", body),
            client=partial(self.client.sweep, **body),
            command=partial(
                run_command,
                self.service,
                "sweep",
                self.model_path,
                corpus=self.corpus_file,
                **options,
            ),
            in_process=partial(phi_core.sweep, self.model, self.corpus_file, **options),
        )

    def build_probe_calls(self, scale: int) -> InterfaceCalls:
        options = tiny.PROBE | {"train_tasks": 20 * scale, "answered_tasks": scale, "depths": "2"}
        return InterfaceCalls(
            rest=partial(self.run_rest_job, "probes", {"model": self.model_path, **options}),
            client=partial(self.client.probe, self.model_path, **options),
            command=partial(run_command, self.service, "probe", self.model_path, **options),
            in_process=partial(phi_core.probe, self.model, **options),
        )

    def build_automata_calls(self, scale: int) -> InterfaceCalls:
        options = {"architecture": "lstm", "steps": 3 * scale, "automata": 20 * scale}
        return InterfaceCalls(
            rest=partial(self.run_rest_job, "studies", {"kind": "automata", **options}),
            client=partial(self.client.study, "automata", **options),
            command=partial(run_command, self.service, "study", "automata", **options),
            in_process=partial(phi_core.automata_study, **options),
        )

    def write_labelled_texts(self, scale: int) -> tuple[list[dict[str, object]], Path]:
        """Return labelled texts, and a JSON Lines file that contains them."""
        texts = [
            {"text": text, "level": index % 5, "group": index // 4, "correct": index % 3 == 0}
            for index, text in enumerate(tiny.make_documents(200 * scale, seed=1))
        ]
        texts_file = self.directory / "texts.jsonl"
        texts_file.write_text("\n".join(map(json.dumps, texts)))
        return texts, texts_file

    def build_scoring_calls(self, scale: int) -> InterfaceCalls:
        texts, texts_file = self.write_labelled_texts(scale)
        body = {"sweep": self.sweep_id, **LAYER_OPTIONS, "texts": texts}
        return InterfaceCalls(
            rest=partial(self.run_rest_job, "scorings", body),
            client=partial(self.client.score, **body),
            command=partial(
                run_command, self.service, "score", self.sweep_id, texts_file, **LAYER_OPTIONS
            ),
            in_process=partial(self.instrument.score, texts, allow_flagged=True),
        )

    def build_instrument_study_calls(self, kind: str, scale: int) -> InterfaceCalls:
        command = partial(run_command, self.service, "study", kind, self.sweep_id, **LAYER_OPTIONS)
        inputs: dict[str, object]
        if kind == "complexity":
            inputs = {"automata": 20 * scale}
            command = partial(command, **inputs)
        else:
            texts, texts_file = self.write_labelled_texts(scale)
            inputs = {"texts": texts}
            command = partial(command, texts_file)
        body = {"sweep": self.sweep_id, **LAYER_OPTIONS, **inputs}
        run_study = getattr(phi_core, f"{kind}_study")
        return InterfaceCalls(
            rest=partial(self.run_rest_job, "studies", {"kind": kind, **body}),
            client=partial(self.client.study, kind, **body),
            command=command,
            in_process=partial(run_study, self.instrument, allow_flagged=True, **inputs),
        )

    def build_calls(self, feature: str, scale: int) -> InterfaceCalls:
        builders = {
            "sweep": self.build_sweep_calls,
            "probe": self.build_probe_calls,
            "automata": self.build_automata_calls,
            "scoring": self.build_scoring_calls,
        }
        if feature in builders:
            return builders[feature](scale)
        return self.build_instrument_study_calls(feature, scale)

    def measure_feature(self, feature: str, scale: int) -> None:
        """Print the seconds that each interface takes, with input sizes multiplied by `scale`."""
        calls = self.build_calls(feature, scale)
        job_path, rest_seconds = time_call(calls.rest)
        _, client_seconds = time_call(calls.client)
        _, command_seconds = time_call(calls.command)
        _, in_process_seconds = time_call(calls.in_process)
        if feature == "scoring":
            text = " ".join(tiny.make_documents(20 * scale, seed=1))
            _, page_seconds = time_call(partial(self.score_in_dashboard, text))
        else:
            _, page_seconds = time_call(partial(self.load_job_page, job_path))
        print_result(
            feature=feature,
            scale=scale,
            in_process=in_process_seconds,
            rest=rest_seconds,
            client=client_seconds,
            command=command_seconds,
            page=page_seconds,
        )

    def measure_cold_start(self) -> None:
        """Time a small sweep in a new Python process, and by the command without a service."""
        options = tiny.SWEEP | {"steps": 10}
        arguments = f"{self.model_path!r}, {str(self.corpus_file)!r}, **{options}"
        script = f"import phi_core; phi_core.sweep({arguments})"
        _, in_process_seconds = time_call(
            lambda: subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
        )
        stopped_service = Service(self.directory / "cold-start-home")
        _, command_seconds = time_call(
            lambda: run_command(
                stopped_service, "sweep", self.model_path, corpus=self.corpus_file, **options
            )
        )
        print_result(feature="cold start", in_process=in_process_seconds, command=command_seconds)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=FEATURES)
    features = parser.parse_args().features
    with (
        tempfile.TemporaryDirectory() as directory,
        Service(Path(directory) / "home", model_dirs=directory) as service,
        sync_playwright() as playwright,
    ):
        service.serve()
        page = playwright.chromium.launch(executable_path=require_executable("chromium")).new_page()
        page.goto(service.sign_in_url)
        page.get_by_role("button", name="Sign out").wait_for()
        benchmark = InterfaceBenchmark(service, page, Path(directory))
        for feature in features:
            benchmark.build_calls(feature, scale=1).rest()  # Warm-up.
            for scale in (1, 10):
                benchmark.measure_feature(feature, scale)
        benchmark.measure_cold_start()


if __name__ == "__main__":
    main()
