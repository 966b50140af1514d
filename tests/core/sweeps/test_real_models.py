"""Pretrained models, which are downloaded from the Hugging Face Hub on first use."""

import pytest
import torch
import transformers

import phi_core
from phi_core.data.corpus.builtin import build_builtin_corpus, list_prose_documents
from phi_core.models.loading import ModelLoader
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from tests.support import tiny


def test_pythia_baseline_loss_matches_fp32():
    name = "EleutherAI/pythia-70m"
    spec = SweepSpec(model=name, budget="quick", context=64)
    runner = SweepRunner(spec, ModelLoader("cpu").load(name), build_builtin_corpus())
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total = tokens = 0
    for batch in runner.evaluation_set.shards[0].heldout:
        labels = torch.where(batch.target_mask.bool(), batch.targets, -100)
        with torch.no_grad():
            logits = reference(batch.ids).logits[:, 1:-1].flatten(0, 1)
        total += torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum").item()
        tokens += batch.target_mask.sum().item()
    assert runner.evaluation_set.baseline_loss == pytest.approx(total / tokens, abs=0.02)
    assert len(runner.model.info.revision) == 40


def test_distilgpt2_collapses_under_a_high_kl_weight_and_not_under_the_default():
    model = ModelLoader("cpu").load("distilbert/distilgpt2")
    corpus = phi_core.Corpus.from_texts(text[:300] for text in list_prose_documents())
    options = {"layers": [4], "budget": "quick", "context": 32, "steps": 5}
    default, collapsed = (
        phi_core.sweep(model, corpus, kl_weight=weight, **options).result for weight in (1, 1000)
    )
    assert (collapsed.layers[0].verdict, collapsed.bands) == ("collapsed", [])
    assert default.layers[0].verdict != "collapsed" and default.layers[0].loss_recovered > 0.85


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("device", ["cuda:0", "spread"])
def test_a_gpu_trains_repeatably_and_its_instrument_scores_alike_on_a_cpu(
    device, model_directory, corpus, tmp_path
):
    first, again = (
        phi_core.sweep(model_directory, corpus, device=device, layers=[1], **tiny.SWEEP)
        for _ in "12"
    )
    assert first.result.layers[0].objective == pytest.approx(
        again.result.layers[0].objective, abs=1e-4
    )
    first.instrument(1).save(tmp_path)
    on_gpu, on_cpu = (
        instrument.score("one two three", allow_flagged=True)[0].phi
        for instrument in (first.instrument(1), phi_core.Instrument.load(tmp_path, device="cpu"))
    )
    assert on_gpu == pytest.approx(on_cpu, rel=1e-2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_gpu_runs_the_automata_study_and_probes_as_a_cpu_does(long_model_directory):
    for architecture in ("transformer", "lstm"):
        options = {"architecture": architecture, "steps": 50, "automata": 20, "contrastive": 0.1}
        assert phi_core.automata_study(device="cuda:0", **options).tasks["in_context"].loss < 3
    on_gpu, on_cpu = (
        phi_core.probe(long_model_directory, device=device, depths=[1], **tiny.PROBE).rows
        for device in ("cuda:0", "cpu")
    )
    assert on_gpu[0] == on_cpu[0]
