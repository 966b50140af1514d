import json
import shutil

import peft
import pytest
import torch
import transformers
from torch import nn

import phi_core
from phi_core.data.tokenizer import TextTokenizer
from phi_core.errors import InputError
from phi_core.models.head import draw_candidates
from phi_core.models.loading import ModelLoader
from phi_core.models.names import check_model_name
from tests.support import tiny

HYBRID_ATTENTION_CONFIG = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {},
    "qwen3_5_text": HYBRID_ATTENTION_CONFIG,
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 8},
    "gemma3_text": {"sliding_window": 8},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 64},
    "bloom": {},
    "mixtral": {"num_local_experts": 3},
    "mamba": {"state_size": 4},
    "cohere": {},
    "granite": {"logits_scaling": 6.0},
    "falcon": {"head_dim": ...},
    "gptj": {"rotary_dim": 8},
    "olmo2": {},
}


def load_model(directory, **options):
    return ModelLoader("cpu").load(str(directory), **options)


def check_parity_and_sweep(directory, reference, corpus):
    model, ids = load_model(directory), torch.randint(1, 300, (2, 20))
    hooked_model = model.hooked_model
    with torch.no_grad():
        expected = reference(input_ids=ids, use_cache=False).logits.log_softmax(-1)
    for layer_index in range(model.info.blocks):  # An identity layer leaves the logits unchanged.
        start = layer_index, hooked_model.compute_hidden_states(ids, layer_index)
        logits = hooked_model.head.compute_logits(
            hooked_model.compute_final_hidden_states(ids, start)
        )
        torch.testing.assert_close(logits.log_softmax(-1), expected, atol=1e-4, rtol=1e-4)
    [result] = phi_core.sweep(model, corpus, layers=[1], **tiny.SWEEP).result.layers
    assert result.status == "succeeded", result.error
    assert result.mean_kl > 0 and result.output_kl > 0
    return model, result


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_passes_parity_and_sweeps(family, tmp_path, tokenizer, corpus):
    tiny.save_model(tmp_path, tokenizer, family, **FAMILIES[family])
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    model, result = check_parity_and_sweep(tmp_path, reference, corpus)
    assert model.info.skips_blocks and result.leak == 0


def test_multimodal_wrapper_uses_its_text_blocks(tmp_path, tokenizer, corpus):
    text_config = tiny.make_model("qwen3_5_text", **HYBRID_ATTENTION_CONFIG).config.to_dict()
    vision_config = {
        "depth": 5,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 32,
    }
    config = transformers.Qwen3_5Config(text_config=text_config, vision_config=vision_config)
    reference = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert check_parity_and_sweep(tmp_path, reference, corpus)[0].info.blocks == 3


def test_adapter_is_merged_into_its_base(tmp_path, model_directory, model, corpus):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    loaded, _ = check_parity_and_sweep(tmp_path, adapted, corpus)
    assert loaded.info.fingerprint != model.info.fingerprint
    with pytest.raises(InputError, match="PHISWEEP_MODEL_DIRS"):  # Its base is not allowed.
        ModelLoader("cpu", [tmp_path]).load(str(tmp_path))


@pytest.mark.parametrize(
    "config_changes", [{"num_hidden_layers": 2}, {"num_hidden_layers": 4}, {"hidden_size": 64}]
)
def test_adapter_of_another_model_is_rejected(config_changes, tmp_path, model_directory):
    adapted = peft.get_peft_model(tiny.make_model(**config_changes), peft.LoraConfig())
    adapted.active_peft_config.base_model_name_or_path = str(model_directory)
    adapted.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="does not fit its base model"):
        load_model(tmp_path)


class LstmModel(nn.Module):
    """`skip_source` adds the embeddings (0) or the first block's output (1) to the head's input."""

    def __init__(self, skip_source=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.skip_source = nn.Embedding(tiny.VOCAB_SIZE, 16), skip_source
        self.blocks = nn.ModuleList(nn.LSTM(16, 16, batch_first=True) for _ in range(3))
        self.head = nn.Linear(16, tiny.VOCAB_SIZE)

    def forward(self, ids):
        states = [self.embed(ids)]
        for block in self.blocks:
            states.append(block(states[-1])[0])
        return self.head(states[-1] + (0 if self.skip_source is None else states[self.skip_source]))


@pytest.mark.parametrize(("skip_source", "skips_blocks"), [(None, True), (0, True), (1, False)])
def test_wrapped_module_is_swept_and_skip_connection_is_detected(
    skip_source, skips_blocks, tokenizer, corpus
):
    model = phi_core.LoadedModel.wrap(LstmModel(skip_source), tokenizer, "lstm")
    [result] = phi_core.sweep(model, corpus, layers=[1], **tiny.SWEEP).result.layers
    assert model.info.skips_blocks == skips_blocks
    assert (result.leak > 0) == (skip_source is not None)
    if skip_source is not None:
        assert result.verdict == "bypassed" and "other input tokens" in result.reason


def test_bidirectional_model_is_rejected(tmp_path, tokenizer):
    with pytest.raises(InputError, match="not causal"):
        load_model(tiny.save_model(tmp_path, tokenizer, "bert"))


def test_unsupported_model_error_names_the_cause(tmp_path, model_directory):
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(InputError, match="not a causal language model"):
        load_model(tmp_path / "t5")
    pickled = shutil.copytree(model_directory, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load_model(pickled)
    without_tokenizer = shutil.copytree(
        model_directory, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*")
    )
    with pytest.raises(InputError, match="tokenizer"):
        load_model(without_tokenizer)


@pytest.mark.parametrize(
    ("file_name", "change", "cause"),
    [
        ("config.json", {"intermediate_size": 48}, r"down_proj.weight has the shape \(32, 64\)"),
        ("config.json", {"num_attention_heads": 5}, "not a multiple"),
        ("config.json", {"hidden_act": "gleu"}, "names 'gleu', unknown"),
        ("config.json", {"num_hidden_layers": 4}, "lacks 9 weights"),
        ("model-00002-of-00005.safetensors", None, "model-00002"),
        ("tokenizer.json", "{}", "tokenizer"),
        ("adapter_config.json", "{", "not JSON"),
    ],
)
def test_corrupt_model_error_names_the_cause(file_name, change, cause, tmp_path, tokenizer):
    tiny.make_model().save_pretrained(tmp_path, max_shard_size="50KB")
    tokenizer.save_pretrained(tmp_path)
    path = tmp_path / file_name
    if change is None:
        path.unlink()
    elif isinstance(change, str):
        path.write_text(change)
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path)


def test_remote_code_is_not_run(tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="never run"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_directory_revision_changes_with_its_weights(tmp_path, tokenizer):
    revision = load_model(tiny.save_model(tmp_path, tokenizer)).info.revision
    tiny.save_model(tmp_path, tokenizer, seed=1)
    with pytest.raises(InputError, match="not those of revision"):
        load_model(tmp_path, revision=revision)


def test_paths_outside_allowed_directories_are_rejected(tmp_path, model_directory):
    (tmp_path / "link").symlink_to(model_directory)
    for name in (str(model_directory), f"{tmp_path}/../x", "../tiny", "https://example.org/model"):
        with pytest.raises(InputError, match="PHISWEEP_MODEL_DIRS"):
            check_model_name(name, [tmp_path])
    with pytest.raises(InputError, match="PHISWEEP_MODEL_DIRS"):
        ModelLoader("cpu", [tmp_path]).load(str(tmp_path / "link"))


def test_context_is_clamped_to_the_model_limit(tmp_path, tokenizer, corpus):
    tiny.save_model(tmp_path, tokenizer, "gpt2", max_position_embeddings=24)
    completed_sweep = phi_core.sweep(tmp_path, corpus, layers=[0], **tiny.SWEEP | {"context": 256})
    assert completed_sweep.result.provenance.plan.context == 24
    assert completed_sweep.instrument(0).score("word " * 100, allow_flagged=True)[0].n_tokens >= 100


def test_bos_is_neither_missing_nor_doubled():
    tokenizer = tiny.make_tokenizer()
    text_tokenizer = TextTokenizer(tokenizer)
    assert text_tokenizer.encode_texts(["<s>one"]) == text_tokenizer.encode_texts(["one"])
    tokenizer.bos_token = None
    assert TextTokenizer(tokenizer).start_token_id == tokenizer.eos_token_id
    tokenizer.eos_token = None
    with pytest.raises(InputError, match="neither a BOS nor an EOS"):
        TextTokenizer(tokenizer)


def test_chunked_loss_matches_cross_entropy_for_256k_vocabulary(tmp_path, tokenizer):
    hooked_model = load_model(tiny.save_model(tmp_path, tokenizer, vocab_size=256_000)).hooked_model
    ids = torch.randint(256_000, (3, 60))
    features = hooked_model.compute_final_hidden_states(ids)
    assert len(list(hooked_model.head.split_into_chunks(features.flatten(0, 1)))) > 1
    expected = nn.functional.cross_entropy(hooked_model.model(ids).mT, ids, reduction="none")
    torch.testing.assert_close(
        hooked_model.head.compute_loss(features, ids), expected, atol=1e-3, rtol=1e-4
    )


def test_sampled_loss_approximates_the_exact_loss(model):
    head, ids = model.hooked_model.head, torch.randint(tiny.VOCAB_SIZE, (2, 20))
    features = model.hooked_model.compute_final_hidden_states(ids)
    generator = torch.Generator().manual_seed(0)
    proposal = head.compute_logits(features).softmax(-1).mean((0, 1))
    exact_loss = head.compute_loss(features, ids)

    def estimate_loss(candidate_count):
        candidates = draw_candidates(proposal, ids, candidate_count, generator)
        return head.estimate_sampled_loss(features, ids, candidates)

    torch.testing.assert_close(estimate_loss(10_000), exact_loss)
    mean_estimate = torch.stack([estimate_loss(128) for _ in range(200)]).mean(0)
    assert (mean_estimate - exact_loss).abs().max() < 0.03


class ReversedBlocksModel(LstmModel):
    def forward(self, ids):
        states = self.embed(ids)
        for block in reversed(self.blocks):
            states, _ = block(states)
        return self.head(states)


class NonlinearHeadModel(LstmModel):
    def forward(self, ids):
        return super().forward(ids).relu()


@pytest.mark.parametrize(
    ("model_class", "cause"),
    [
        (ReversedBlocksModel, r"in the order \[2, 1, 0\]"),
        (NonlinearHeadModel, r"Logit parity failed.* differs by 0\.\d+ nats"),
    ],
)
def test_failed_load_check_reports_the_measured_value(model_class, cause, tokenizer):
    with pytest.raises(InputError, match=cause):
        phi_core.LoadedModel.wrap(model_class(), tokenizer, "lstm")
