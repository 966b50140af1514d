import json
import random

import numpy as np
import pytest
import torch

import phi_core
from phi_core.errors import InputError
from phi_core.models.loading import ModelLoader
from phi_core.probes.answers import Trial
from phi_core.probes.arms import draw_conclusion, summarize_arms
from phi_core.probes.functions import (
    Step,
    apply_pipeline,
    compute_signature,
    draw_input,
    enumerate_functions,
)
from phi_core.probes.linear import LayerProbes, Split, compute_readout
from phi_core.probes.runner import run_probe
from phi_core.probes.states import ProbeFeatures, extract_features
from phi_core.probes.tasks import draw_tasks
from phi_core.progress import ignore_progress
from phi_core.schemas.probe_results import ARMS, Answer
from phi_core.schemas.probe_specs import BUDGETS, ProbeOptions
from tests.support import tiny
from tests.support.tiny import PROBE, InterruptingMonitor

# The last character of each text determines its label.
LABELLED_TEXTS = [
    {"text": f"{text} {'.?!'[index % 3]}", " Label ": "abc"[index % 3]}
    for index, text in enumerate(tiny.make_documents(90))
]
TEXT_INDICES = np.arange(500)
SPLIT = Split(*np.split(TEXT_INDICES, [200, 300]))
MEAN_EMBEDDING_INDEX = 5


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_test_tasks_are_held_out_and_irreducible(depth):
    splits = draw_tasks(depth, BUDGETS["original"], seed=0)
    assert list(map(len, splits)) == [500, 100, 100]
    assert len({str(task.inputs) for task in splits.all_tasks}) == 700

    # Functions are compared on inputs that are independent of SIGNATURE_INPUTS.
    inputs = [draw_input(random.Random(seed)) for seed in range(300)]

    def compute_distinct_outputs(tasks):
        pipelines = {task.pipeline for task in tasks}
        return {
            str([apply_pipeline(pipeline, values) for values in inputs]) for pipeline in pipelines
        }

    fitting_outputs = compute_distinct_outputs(splits.train + splits.validation)
    assert bool(compute_distinct_outputs(splits.test) & fitting_outputs) == (depth == 1)
    for task in splits.test:
        assert len(task.inputs) == 14
        assert all(4 <= len(values) <= 8 for values in task.inputs)
        signature = compute_signature(task.pipeline)
        assert not any(signature in enumerate_functions(step_count) for step_count in range(depth))
        assert task.format_question().count("\nf(") == 8


@pytest.mark.parametrize(
    ("operations", "expected_depth"), [(["reverse", "reverse"], 0), (["sort_up", "reverse"], 1)]
)
def test_reducible_pipeline_is_enumerated_at_its_minimal_depth(operations, expected_depth):
    signature = compute_signature([Step(operation) for operation in operations])
    assert signature in enumerate_functions(expected_depth)
    assert signature not in enumerate_functions(2)


def test_batched_hidden_states_match_unbatched(model):
    prompts = [[5, 6, 7, 8, 9], [9, 8], [3, 4, 5]]
    features = extract_features(model, prompts, ignore_progress)
    for index, ids in enumerate(prompts):
        expected = model.hooked_model.compute_hidden_states(torch.tensor([ids]), 1)[0, -1]
        assert np.allclose(features.hidden_states[1, index], expected, atol=1e-5)


def compute_synthetic_readout(signal_text_indices):
    """Probe Gaussian noise that encodes the label only at {feature index: text indices}.

    Feature indices 0 to 3 are layers, 4 is the last embedding and 5 is the mean embedding.
    """
    rng = np.random.default_rng(0)
    labels, values = rng.integers(4, size=500), rng.normal(size=(6, 500, 12))
    for feature_index, text_indices in signal_text_indices.items():
        values[feature_index, text_indices, labels[text_indices]] += 5
    features = ProbeFeatures(values[:4], values[4], values[MEAN_EMBEDDING_INDEX])
    return compute_readout([LayerProbes(features, labels, SPLIT, ignore_progress)])


def test_layer_signal_is_detected_by_probe_and_not_by_controls():
    readout = compute_synthetic_readout({2: TEXT_INDICES})
    assert readout.layer == 2 and readout.beats_majority and readout.accuracy > 0.95
    assert max(readout.shuffled_label_accuracy, readout.mean_embedding_accuracy) < 0.36


def test_embedding_signal_is_detected_by_embedding_control():
    readout = compute_synthetic_readout({MEAN_EMBEDDING_INDEX: TEXT_INDICES})
    assert readout.mean_embedding_accuracy > 0.95 and not readout.beats_majority


def test_layer_selection_ignores_test_split():
    readout = compute_synthetic_readout(
        {0: np.r_[SPLIT.train, SPLIT.validation], 3: np.r_[SPLIT.train, SPLIT.test]}
    )
    assert readout.layer == 0 and not readout.beats_majority
    assert readout.by_layer[3].accuracy > 0.95


def make_trial(solving_arms, *, probe_right):
    """A trial in which only the last sampled answer of each of `solving_arms` passes."""
    null_fields = dict.fromkeys(Answer.model_fields)
    answers = [
        Answer.model_construct(**null_fields | {"arm": arm, "grade": grade})
        for arm in ARMS
        for grade in ("wrong", "wrong", "passed" if arm in solving_arms else "wrong")
    ]
    return Trial(probe_right=probe_right, answers=answers, unhinted_obedience={})


@pytest.fixture
def trials():
    return (
        [make_trial({"probe"}, probe_right=True)] * 12
        + [make_trial(set(ARMS) - {"wrong"}, probe_right=False)] * 3
        + [make_trial(set(), probe_right=False)] * 15
    )


def test_arms_are_compared_with_corrected_paired_test(trials):
    arms = summarize_arms(trials)
    probe_arm = arms["probe"]
    assert (probe_arm.greedy, probe_arm.coverage, probe_arm.probe_right.coverage) == (0, 0.5, 1)
    assert probe_arm.coverage_against_no_hint.p == pytest.approx(12 * 2 * 0.5**12)
    assert 0 < probe_arm.coverage_against_no_hint.difference_ci[0] < 0.4
    low, high = arms["neutral"].coverage_against_no_hint.difference_ci
    assert low < 0 < high
    conclusion = draw_conclusion(trials, arms)
    assert conclusion.has_power
    assert conclusion.finding == (
        "Against `no_hint`, `probe` changes coverage by +0.40. No other difference is significant."
    )


def test_comparison_has_no_power_with_eight_solved_tasks(trials):
    conclusion = draw_conclusion(trials[7:], summarize_arms(trials[7:]))
    assert not conclusion.has_power and "no power" in conclusion.finding


def test_resumed_probe_sweep_matches_uninterrupted_run(long_model_directory):
    model = ModelLoader("cpu").load(str(long_model_directory))
    options = ProbeOptions(model="any", depths=[1, 2], seeds=2, **PROBE)
    # A countdown that starts at 0 never interrupts, and so counts the progress reports.
    monitor = InterruptingMonitor(0)
    expected = run_probe(model, options, [], monitor)
    report_count = -monitor.reports_until_interrupt

    monitor = InterruptingMonitor(report_count - 2)
    monitor.should_checkpoint = lambda: True
    with pytest.raises(KeyboardInterrupt):
        run_probe(model, options, [], monitor)
    assert run_probe(model, options, [], monitor) == expected
    resumed_report_count = -monitor.reports_until_interrupt
    assert resumed_report_count < report_count / 4

    depth_result = expected.depths["2"]
    assert depth_result.tested == 20 and depth_result.arms["probe"].tasks == 4
    assert not depth_result.has_power
    assert depth_result.last_embedding_accuracy <= depth_result.majority
    seed_accuracies = [summary.accuracy for summary in depth_result.seeds]
    assert np.mean(seed_accuracies) == pytest.approx(depth_result.accuracy)
    hints = {row["arm"]: row["hint"] for row in expected.rows if row["task"] == 0}
    assert hints["no_hint"] is None and hints["wrong"] != hints["oracle_type"]
    assert all(row["hint"] in row["prompt"] for row in expected.rows if row["hint"])


def test_duplicate_labelled_texts_share_a_split(long_model_directory):
    result = phi_core.probe(long_model_directory, LABELLED_TEXTS * 2)
    assert result.texts.beats_majority and "may only read the tokens" in result.finding
    splits = [row["split"] for row in result.rows]
    assert splits[:90] == splits[90:] and splits.count("test") == 36


def test_rare_class_and_overlong_text_are_rejected(long_model_directory):
    with pytest.raises(ValueError, match="'z' has 1"):
        phi_core.probe(long_model_directory, [*LABELLED_TEXTS, {"text": "rare", "label": "z"}])
    with pytest.raises(InputError, match="row_index 90: The text has"):
        phi_core.probe(long_model_directory, [*LABELLED_TEXTS, {"text": "q " * 2000, "label": "a"}])


def test_identical_texts_in_different_groups_are_rejected(long_model_directory):
    texts = [{"text": "a", "label": "a", "group": group} for group in ("first", "second")]
    with pytest.raises(ValueError, match="two groups 'first' and 'second'"):
        phi_core.probe(long_model_directory, texts)


def test_command_runs_probe_and_answers_are_paginated(service, client, long_model_directory):
    arguments = ["--depths", 1, "--json"]
    for name, value in PROBE.items():
        arguments += [f"--{name.replace('_', '-')}", value]
    process = service.run("probe", long_model_directory, *arguments)
    probe = client.job(json.loads(process.stdout)["id"])
    assert tuple(probe.result.depths["1"].arms) == ARMS

    answers = list(client.answers(probe.id))
    assert len(answers) == 2 * 7 * 3  # Tasks, arms, and answers per arm.
    url = f"/v1/{probe.path}/answers?arm=wrong"
    first_page = client._send_request("GET", f"{url}&limit=4").json()
    second_page = client._send_request("GET", f"{url}&cursor={first_page['next']}").json()
    expected_items = [answer.model_dump() for answer in answers if answer.arm == "wrong"]
    assert first_page["items"] + second_page["items"] == expected_items

    assert "Hint: the first step" in service.run("answers", probe.id, "--arm", "probe").stdout
    assert "oracle_full" in service.run("show", probe.id).stdout


def test_client_probes_labelled_texts(client, long_model_directory):
    assert client.probe(str(long_model_directory), LABELLED_TEXTS).result.texts.beats_majority


def test_probe_job_fails_if_prompt_exceeds_context_limit(client, model_directory):
    assert "do not fit the 128" in client.probe(str(model_directory), **PROBE).error
