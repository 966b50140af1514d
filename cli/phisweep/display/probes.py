"""Print probe sweeps and their answers."""

from collections.abc import Iterable, Sequence

from phi_common.resources import Probe, ProbeSummary
from phi_core.schemas.probe_results import Answer, Readout
from phisweep.display.terminal import format_number, format_with_interval, print_stdout, print_table

EXAMPLE_COMMAND = "phisweep probe HuggingFaceTB/SmolLM2-135M-Instruct --budget quick"

_ACCURACY_FIELDS_BY_LABEL = {
    "probe": "accuracy",
    "majority": "majority",
    "shuffled labels": "shuffled_label_accuracy",
    "last embedding": "last_embedding_accuracy",
    "mean embedding": "mean_embedding_accuracy",
}


def _print_accuracies(title: str, readout: Readout) -> None:
    rows = (
        (label, format_with_interval(readout, field_name))
        for label, field_name in _ACCURACY_FIELDS_BY_LABEL.items()
    )
    print_table((f"{title}, layer {readout.layer}", f"accuracy on {readout.tested}"), rows)


def print_details(probe: Probe) -> None:
    print_stdout(f"Probe {probe.id} of {probe.spec.model}: {probe.status}")
    if probe.result is None:
        return
    if probe.result.texts:
        _print_accuracies(probe.spec.label, probe.result.texts)
        print_stdout(probe.result.finding)
    for task_depth, depth_result in probe.result.depths.items():
        _print_accuracies(f"depth {task_depth}", depth_result)
        if depth_result.arms:
            rows = (
                (
                    arm_name,
                    format_with_interval(arm, "greedy"),
                    format_with_interval(arm, "coverage"),
                    format_number(arm.obeyed, ".2f"),
                )
                for arm_name, arm in depth_result.arms.items()
            )
            print_table(("arm", "greedy@1", f"coverage@{probe.spec.samples}", "obeyed"), rows)
        print_stdout(depth_result.finding)


def print_summaries(probes: Sequence[ProbeSummary]) -> None:
    rows = (
        (job.id, job.spec.name or job.spec.model, job.status, job.finding or "", job.owner)
        for job in probes
    )
    print_table(("id", "name", "status", "finding", "owner"), rows)


def _print_multiline(text: str) -> None:
    # `print_stdout` replaces control characters, which include tabs and newlines.
    for line in text.expandtabs(4).split("\n"):
        print_stdout(line)


def print_answers(answers: Iterable[Answer], *, as_json: bool) -> None:
    """Print `answers` as JSON Lines, or as text with each prompt once above its answers."""
    previous_prompt = None
    for answer in answers:
        if as_json:
            print(answer.model_dump_json())
            continue
        if answer.prompt != previous_prompt:
            previous_prompt = answer.prompt
            _print_multiline(f"== Depth {answer.depth}, task {answer.task}: {answer.function}")
            _print_multiline(answer.prompt)
        decoding = f"sample {answer.sample}" if answer.sample else "greedy"
        _print_multiline(f"-- {answer.arm}, {decoding}: {answer.grade}. {answer.error or ''}")
        _print_multiline(answer.answer)
