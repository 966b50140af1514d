"""A revision and a fingerprint identify the weights that are loaded."""

import hashlib
import json
import os
import shutil

import peft
import pytest
import torch
import transformers

from phi_core.errors import InputError
from phi_core.models import loading
from phi_core.models.loading import ModelLoader
from tests.support import tiny

IDS = torch.arange(1, 41).view(2, 20)
RELEASED_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.safetensors"]


def load_model(directory, **options):
    return ModelLoader("cpu").load(str(directory), **options)


def compute_log_probs(loaded):
    return loaded.hooked_model.model(IDS).float().log_softmax(-1)


def compute_released_hash(directory, patterns):
    """The hash that version 0.1.0 stored."""
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:40]


def save_adapter(directory, base_directory, **options):
    base = transformers.AutoModelForCausalLM.from_pretrained(base_directory)
    config = peft.LoraConfig(r=4, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(directory, save_embedding_layers=False)
    return adapted


@pytest.fixture
def directory(tmp_path, model_directory):
    return shutil.copytree(model_directory, tmp_path / "model")


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory, tokenizer):
    other_directory = tiny.save_model(tmp_path_factory.mktemp("other"), tokenizer, seed=1)
    return other_directory / "model.safetensors"


def test_overwriting_the_checkpoint_leaves_loaded_weights_unchanged(directory, other_weights):
    loader = ModelLoader("cpu")
    loaded = loader.load(str(directory))
    expected, revision = compute_log_probs(loaded), loaded.info.revision
    shutil.copyfile(other_weights, directory / "model.safetensors")
    assert compute_log_probs(loader.load(str(directory), revision)).equal(expected)
    latest = loader.load(str(directory))
    assert latest.info.revision != revision and not compute_log_probs(latest).equal(expected)
    with pytest.raises(InputError, match="not those of revision"):
        loader.load(str(directory), revision)


def test_overwrite_that_preserves_mtime_changes_the_fingerprint(
    directory, other_weights, monkeypatch
):
    monkeypatch.setattr("time.time_ns", lambda: 2**62)  # Every file is old enough to be cached.
    path = directory / "model.safetensors"
    fingerprint, stat = load_model(directory).info.fingerprint, path.stat()
    shutil.copyfile(other_weights, path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not load_model(directory).has_fingerprint(fingerprint)


def test_overwrite_between_hashing_and_loading_is_rejected(directory, other_weights, monkeypatch):
    read_weights = loading.read_weights

    def read_after_overwrite(*args, **kwargs):
        shutil.copyfile(other_weights, directory / "model.safetensors")
        return read_weights(*args, **kwargs)

    monkeypatch.setattr(loading, "read_weights", read_after_overwrite)
    with pytest.raises(InputError, match=r"modified while it was loading: model\.safetensors"):
        load_model(directory)


@pytest.mark.parametrize("shard_size", ["1GB", "50KB"])
def test_unrelated_files_leave_the_released_hashes_unchanged(
    shard_size, tmp_path, tokenizer, other_weights
):
    tiny.make_model().save_pretrained(tmp_path, max_shard_size=shard_size)
    tokenizer.save_pretrained(tmp_path)
    revision = compute_released_hash(tmp_path, RELEASED_PATTERNS)
    fingerprint = compute_released_hash(tmp_path, ["*.safetensors"])
    (tmp_path / "eval_results.json").write_text("{}")
    shutil.copyfile(other_weights, tmp_path / "consolidated.safetensors")
    info = load_model(tmp_path, revision=revision).info
    assert (info.revision, info.fingerprint) == (revision, fingerprint)


def test_released_hashes_that_include_unrelated_files_still_match(directory, other_weights):
    (directory / "eval_results.json").write_text("{}")
    (directory / "consolidated.safetensors").write_bytes(b"unused")
    revision = compute_released_hash(directory, RELEASED_PATTERNS)
    fingerprint = compute_released_hash(directory, ["*.safetensors"])
    for index in range(30):
        (directory / f"results-{index}.json").write_text(str(index))
    (directory / "optimizer.safetensors").write_bytes(b"added later")
    os.utime(directory / "optimizer.safetensors", (0, 0))
    assert load_model(directory, revision=revision).has_fingerprint(fingerprint)
    shutil.copyfile(directory / "model.safetensors", directory / "backup.safetensors")
    shutil.copyfile(other_weights, directory / "model.safetensors")
    assert not load_model(directory).has_fingerprint(fingerprint)
    with pytest.raises(InputError, match="not those of revision"):
        load_model(directory, revision=revision)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_editing_a_loaded_file_invalidates_the_revision(name, directory):
    revision = load_model(directory).info.revision
    (directory / name).write_text((directory / name).read_text() + " ")
    with pytest.raises(InputError, match="not those of revision"):
        load_model(directory, revision=revision)


def test_index_that_names_a_file_outside_the_directory_is_rejected(directory):
    (directory / "model.safetensors").rename(directory.parent / "outside.safetensors")
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="inside the model's directory"):
        load_model(directory)


def test_generation_config_is_loaded(directory):
    transformers.GenerationConfig(eos_token_id=[0, 7]).save_pretrained(directory)
    assert load_model(directory).hooked_model.model.model.generation_config.eos_token_id == [0, 7]


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_adapter_on_tied_embeddings_gives_the_unmerged_logits(targets, tmp_path, tokenizer):
    base = tiny.save_model(tmp_path / "base", tokenizer, tie_word_embeddings=True)
    adapted = save_adapter(tmp_path / "adapter", base, target_modules=["q_proj", *targets])
    expected = adapted(input_ids=IDS).logits.log_softmax(-1)
    for precision, max_error in (("fp32", 1e-4), ("bf16", 0.2)):
        actual = compute_log_probs(load_model(tmp_path / "adapter", precision=precision))
        assert (actual - expected).abs().mean() < max_error


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_incorrect_merge_fails_the_parity_check(precision, tmp_path, model_directory, monkeypatch):
    save_adapter(tmp_path, model_directory)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(InputError, match="Logit parity failed for the adapter"):
        load_model(tmp_path, precision=precision)


def test_adapter_provenance_names_and_pins_its_base(tmp_path, directory, other_weights):
    adapter_directory, loader = tmp_path / "adapter", ModelLoader("cpu")
    save_adapter(adapter_directory, directory)
    (directory / "consolidated.safetensors").write_bytes(b"unused")
    loaded = loader.load(str(adapter_directory))
    assert loaded.info.model_dump().get("adapter") == {
        "type": "LORA",
        "base_model": str(directory),
        "base_revision": load_model(directory).info.revision,
    }
    hashes = [
        compute_released_hash(path, ["*.safetensors"]) for path in (adapter_directory, directory)
    ]
    assert loaded.has_fingerprint(hashes[0][:20] + hashes[1][:20])
    assert loader.load_pinned(loaded.info) is loaded
    shutil.copyfile(other_weights, directory / "model.safetensors")
    assert not loader.load(str(adapter_directory)).has_fingerprint(loaded.info.fingerprint)
    with pytest.raises(InputError, match="not those of revision"):
        loader.load_pinned(loaded.info)


def test_unknown_quantization_method_is_rejected(directory):
    path = directory / "config.json"
    change = {"quantization_config": {"quant_method": "homemade"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match="quant_method='homemade'"):
        load_model(directory)


def test_4_bit_checkpoint_is_recorded_and_keeps_its_adapter(tmp_path, tokenizer, monkeypatch):
    pytest.importorskip("bitsandbytes")
    source = tiny.save_model(tmp_path / "source", tokenizer, hidden_size=256, head_dim=32)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu"
    ).save_pretrained(tmp_path / "nf4")
    tokenizer.save_pretrained(tmp_path / "nf4")
    monkeypatch.setattr(loading, "has_fast_bf16", lambda _: True)
    info = ModelLoader("spread").load(str(tmp_path / "nf4")).info
    assert info.model_dump().get("quantization") == "bitsandbytes 4-bit nf4"
    assert 0 < abs(info.bf16_loss_shift) < 0.5
    adapted = save_adapter(tmp_path / "adapter", tmp_path / "nf4")
    loaded = load_model(tmp_path / "adapter", precision="fp32")
    expected = adapted(input_ids=IDS).logits.log_softmax(-1)
    torch.testing.assert_close(compute_log_probs(loaded), expected, atol=1e-3, rtol=1e-3)
    assert (loaded.info.quantization, loaded.info.adapter.type) == (info.quantization, "LORA")
