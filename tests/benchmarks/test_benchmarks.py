"""The benchmarks that need no download still run. Their timings are not checked."""

import json
import math
import os
import subprocess
import sys

import pytest

from benchmarks import ablation, percentile, probing, search, speed, throughput
from benchmarks.baselines import Baseline, draw_baseline_batches
from phi_core import Corpus, read_corpus
from phi_core.models.loading import ModelLoader
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from tests.support import tiny


def run(benchmark, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments), "--budget", "quick"])
    benchmark.main()
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_speed_benchmark_tunes_the_rate_and_bounds_only_compared_depths(
    monkeypatch, capsys, model_directory, corpus_file
):
    options = ["--layers", "0,1", "--baseline-layers", 1, "--cap", 0.3, "--paper-cap", 0.1]
    options += ["--tuning-steps", 8]
    lines = run(speed, monkeypatch, capsys, corpus_file, "--model", model_directory, *options)
    trial_objectives = {
        float(line["trial"]): line["objective"] for line in lines if "trial" in line
    }
    [summary_index] = (n for n, line in enumerate(lines) if "sweep_ratio_over" in line)
    last = lines[summary_index - 1]
    assert (last["baseline"], lines[-1]["baseline"]) == ("ordinary loop", "paper")
    assert min(trial_objectives) < float(last["rate"]) < max(trial_objectives)
    assert trial_objectives[float(last["rate"])] == min(trial_objectives.values())
    bound = last["seconds"] * (last["objective"] >= last["target"]) / lines[0]["seconds_a_depth"]
    assert lines[summary_index]["sweep_ratio_over"] == pytest.approx(bound / 2, abs=0.005)


def test_forked_speed_benchmark_gives_the_same_objectives(model_directory, corpus_file):
    command = [sys.executable, "-m", "benchmarks.speed", corpus_file, "--model", model_directory]
    command += ["--budget", "quick", "--layers", "1", "--baseline-layers", "1", "--cap", "0.1"]
    command += ["--paper-cap", "0.1", "--tuning-steps", "5"]

    def list_trials(*more):
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        lines = subprocess.check_output([*command, *more], env=env, text=True).splitlines()
        assert any("sweep_ratio_over" in line for line in lines)
        return [line for line in lines if "trial" in line]

    assert list_trials("--fork") == list_trials() != []


def test_crashed_baseline_process_raises():
    assert speed.start_forked(lambda: 2.5)() == 2.5
    with pytest.raises(RuntimeError, match="status 9"):
        speed.start_forked(lambda: os._exit(9))()


@pytest.mark.parametrize(
    ("target", "attempts", "bound"), [(-math.inf, [5], 10), (math.inf, [5, 2, 1], 0)]
)
def test_a_baseline_is_halved_until_it_falls_short(target, attempts, bound, model, corpus, capsys):
    runner = SweepRunner(SweepSpec(model="tiny", **tiny.SWEEP), model, corpus)
    runner.prepare()
    baseline = Baseline(runner, 1, ordinary=True, batch_tokens=128)
    assert speed.measure_time_to_target(baseline, 2.0, target, cap_seconds=9) == bound
    assert [json.loads(line)["steps"] for line in capsys.readouterr().out.splitlines()] == attempts


def test_the_search_is_replayed_on_a_full_sweep(monkeypatch, capsys, model_directory, corpus_file):
    *layers, summary = run(search, monkeypatch, capsys, corpus_file, "--model", model_directory)
    assert summary["auto_depths"] == [
        line["layer"] for line in layers
    ]  # The model is that shallow.
    assert (summary["auto_bands"], summary["share_of_cost"]) == (summary["full_bands"], 1)


def test_a_baseline_reaches_the_same_numbers_without_cached_states(model_directory, corpus_file):
    spec = SweepSpec(model=str(model_directory), layers=[1], budget="quick")
    runner = SweepRunner(spec, ModelLoader().load(spec.model), read_corpus(corpus_file))
    runner.prepare()
    baseline = Baseline(runner, 1, ordinary=True, batch_tokens=512, learning_rate=2e-3)
    cached, uncached = baseline.train(6), baseline.train(6, cached=False)
    assert cached.curve[-1].objective < cached.curve[0].objective
    assert cached.objective == pytest.approx(uncached.objective, abs=1e-5)


def test_baseline_batches_are_new_and_exclude_heldout_windows(model):
    spec = SweepSpec(model="tiny", layers=[1], budget="quick")
    runner = SweepRunner(spec, model, Corpus.from_texts(tiny.make_documents(2000)))
    text = draw_baseline_batches(runner, 100, runner.plan.batch_tokens)
    rows = {
        tuple(ids[1:][real.bool()].tolist())
        for batch in text
        for ids, real in zip(batch.ids, batch.mask, strict=True)
    }
    assert len(text) >= 100 > len(runner.batches)
    assert not rows & set(map(tuple, runner.evaluation_set.windows))


def test_each_ablation_changes_the_layer(monkeypatch, capsys, model_directory, corpus_file):
    options = ["--model", model_directory, "--layer", 1, "--steps", 10]
    lines = run(ablation, monkeypatch, capsys, corpus_file, *options)
    assert len({(line["repeated"], line["counting"]) for line in lines}) == len(ablation.VARIANTS)


def test_percentile_benchmark_scores_unused_windows(monkeypatch, capsys, model_directory, tmp_path):
    corpus = tmp_path / "corpus.json"
    corpus.write_text(json.dumps(tiny.make_documents(2000)))
    _, *lines = run(
        percentile, monkeypatch, capsys, corpus, "--model", model_directory, "--layer", 1
    )
    assert [line["tokens"] for line in lines] == list(percentile.PREFIX_LENGTHS)
    assert 0 < lines[0]["texts"] < percentile.WINDOW_COUNT


def test_reference_probing_gives_the_same_greedy_answers(monkeypatch, capsys, long_model_directory):
    sizes = ["--train-tasks", 20, "--test-tasks", 2, "--answered-tasks", 1, "--max-tokens", 4]
    [line] = run(probing, monkeypatch, capsys, "--model", long_model_directory, *sizes)
    assert line["equal"] == line["greedy_answers"] == 7


def test_throughput_is_projected_from_a_short_sweep(monkeypatch, capsys):
    options = ["--shape", "tiny", "--steps", 4, "--max-group-size", 2]
    *phases, sweep = run(throughput, monkeypatch, capsys, *options)
    assert [(line["layers"], line["phase"]) for line in phases] == [
        ("0-1", "surrogate"),
        ("0-1", "fine-tuning"),
    ]
    assert sweep["min_latent_dims"] == 32 and sweep["full_seconds"] > sweep["seconds"]
