"""Loading within limited memory: the fp32 reference, `spread`, and shapes without weights."""

import shutil
from types import SimpleNamespace

import peft
import psutil
import pytest
import torch
import transformers

from phi_core.errors import InputError
from phi_core.models import loading
from phi_core.models.loading import ModelLoader
from phi_core.models.placement import build_device_map
from phi_core.models.reference import Fp32Reference
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.dry_run import plan_dry_run
from phi_core.sweeps.runner import SweepRunner
from tests.core.models.test_models import FAMILIES
from tests.support import tiny

IDS = torch.arange(1, 41).view(2, 20)


@pytest.fixture
def fast_bf16(monkeypatch):
    monkeypatch.setattr(loading, "has_fast_bf16", lambda _: True)
    monkeypatch.setattr(loading, "MIN_BF16_WIDTH", 1)


def load_model(directory, precision):
    return ModelLoader("cpu").load(str(directory), precision=precision)


def compute_check_loss(loaded):
    hooked_model = loaded.hooked_model
    ids = loading._make_check_ids(loaded.tokenizer, loaded.context_limit, hooked_model.device)
    features = hooked_model.compute_final_hidden_states(ids)
    return float(hooked_model.head.compute_loss(features[:, :-1], ids[:, 1:]).mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_reference_logits_equal_those_of_an_fp32_load(family, tmp_path, tokenizer):
    tiny.save_model(tmp_path, tokenizer, family, **FAMILIES[family])
    expected = load_model(tmp_path, "fp32").hooked_model.model(IDS)
    loaded = load_model(tmp_path, "bf16")
    pretrained = loaded.hooked_model.model
    bf16_logits = pretrained(IDS)
    reference = Fp32Reference(pretrained.model, pretrained.blocks, loaded.files)
    logits = reference.compute_logits(pretrained.model, IDS)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert pretrained(IDS).equal(bf16_logits)


@pytest.mark.parametrize("checkpoint", ["fp32", "fp16", "adapter"])
def test_loss_shift_is_relative_to_an_fp32_load(checkpoint, tmp_path, tokenizer, fast_bf16):
    directory = tmp_path / "base"
    model = tiny.make_model(tie_word_embeddings=True)
    (model.half() if checkpoint == "fp16" else model).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    if checkpoint == "adapter":
        base = transformers.AutoModelForCausalLM.from_pretrained(directory)
        directory = tmp_path / "adapter"
        config = peft.LoraConfig(init_lora_weights=False, use_dora=True)
        peft.get_peft_model(base, config).save_pretrained(directory)
    loaded = load_model(directory, "auto")
    expected = compute_check_loss(loaded) - compute_check_loss(load_model(directory, "fp32"))
    assert loaded.info.precision == "bf16" and abs(expected) > 2e-5
    assert loaded.info.bf16_loss_shift == pytest.approx(expected, abs=5e-6)


def test_auto_holds_one_block_in_fp32_at_a_time(model_directory, fast_bf16):
    blocks, fp32_block_counts = [], []

    def is_stored_in_fp32(block):
        weight = block.mlp.up_proj.weight
        return weight.untyped_storage().nbytes() >= 4 * weight.numel()

    def count_fp32_blocks(module, _args):
        if hasattr(module, "layers"):
            blocks[:] = module.layers
        fp32_block_counts.append(sum(map(is_stored_in_fp32, blocks)))

    with torch.nn.modules.module.register_module_forward_pre_hook(count_fp32_blocks):
        assert load_model(model_directory, "auto").info.precision == "bf16"
    assert len(blocks) == 3 and max(fp32_block_counts) == 1


def test_auto_falls_back_to_fp32_above_the_limit(model_directory, fast_bf16, monkeypatch):
    shift = load_model(model_directory, "auto").info.bf16_loss_shift
    monkeypatch.setattr(loading, "MAX_BF16_SHIFT", abs(shift) / 2)
    loaded = load_model(model_directory, "auto")
    assert (loaded.info.precision, loaded.hooked_model.dtype) == ("fp32", torch.float32)
    assert loaded.info.bf16_loss_shift == shift


@pytest.mark.skipif(torch.cuda.is_available(), reason="the limit is set on host memory")
def test_spread_rejects_a_model_that_would_be_offloaded(model_directory, model, monkeypatch):
    loaded = ModelLoader("spread").load(str(model_directory))
    assert loaded.hooked_model.model(IDS).equal(model.hooked_model.model(IDS))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=150_000))
    with pytest.raises(InputError, match=r"does not fit .* 0\.21 MiB .* 0\.13 MiB on cpu"):
        ModelLoader("spread").load(str(model_directory))


def test_device_map_uses_every_gpu_or_reports_the_sizes(monkeypatch):
    monkeypatch.setattr("transformers.integrations.accelerate.accelerate_max_memory", dict)
    with torch.device("meta"):  # 6.7 billion parameters.
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
    device_map = build_device_map(model, "llama", {0: 8 * 2**30, 1: 8 * 2**30})
    assert (device_map["model.embed_tokens"], device_map["lm_head"]) == (0, 1)
    expected_message = r"12\.55 GiB in torch.bfloat16.* 6\.00 GiB on cuda:0, 6\.00 GiB on cuda:1"
    with pytest.raises(InputError, match=expected_message):
        build_device_map(model, "llama", {0: 6 * 2**30, 1: 6 * 2**30})


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_dry_run_matches_the_plan_of_the_loaded_model(family, tmp_path, tokenizer, corpus):
    base = tiny.save_model(tmp_path / "base", tokenizer, family)
    spec = SweepSpec(model=str(base), **tiny.SWEEP)
    planner = SweepRunner(spec, load_model(base, "fp32"), corpus).planner
    (base / "model.safetensors").unlink()
    peft.LoraConfig(base_model_name_or_path=str(base)).save_pretrained(tmp_path / "adapter")
    for directory in (base, tmp_path / "adapter"):
        spec = spec.model_copy(update={"model": str(directory), "precision": "fp32"})
        dry_run = plan_dry_run(spec, [tmp_path], gpu_memory_gib=24, cache_bytes=0)
        [group] = dry_run.groups
        assert group.layers == [0, 1, 2] and dry_run.weight_bytes == planner.model.weight_bytes
        expected_flops = planner.estimate_training_flops(group.layers, cached=False)
        assert dry_run.flops == pytest.approx(expected_flops, rel=0.05)
    disallowed_directory = shutil.copytree(base, tmp_path / "outside")
    with pytest.raises(InputError, match="PHISWEEP_MODEL_DIRS"):
        plan_dry_run(SweepSpec(model=str(disallowed_directory)), [base])
