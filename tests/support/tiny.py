"""Tiny randomly initialized models, and a tokenizer, corpus and job options to match."""

import json
import random

import torch
import transformers

from phi_core.data.corpus import builtin
from phi_core.diagnostics.synthetic import train_tokenizer
from phi_core.progress import Monitor

VOCAB_SIZE = 384
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
SWEEP = {"budget": "quick", "context": 32, "steps": 4}
"""Sweep options under which one layer of a tiny model trains in well under a second."""
LOOSE_LIMITS = {"loss_delta": 0.01, "output_kl": 9, "control_ratio": 0}
"""Verdict limits that a random model can meet: only `loss_delta` is constrained."""
PROBE = {"train_tasks": 20, "test_tasks": 10, "answered_tasks": 2, "samples": 2, "max_tokens": 6}


def make_tokenizer():
    tokenizer = train_tokenizer(builtin.list_prose_documents()[:20], VOCAB_SIZE)
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.bos_token, CHAT_TEMPLATE
    return tokenizer


def make_model(model_type="llama", seed=0, **config_overrides):
    """Build a random causal LM. `config_overrides` set config fields; `...` omits a field."""
    default_fields = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 128,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    merged_fields = default_fields | config_overrides
    config_fields = {name: value for name, value in merged_fields.items() if value is not ...}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **config_fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_model(directory, tokenizer, model_type="llama", **config_overrides):
    make_model(model_type, **config_overrides).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def make_documents(count=120, seed=0):
    """Return `count` distinct texts of 10 to 30 random words."""
    rng = random.Random(seed)
    words = sorted({word for word in builtin.list_prose_documents()[0].split() if word.isalpha()})
    return [" ".join(rng.choices(words, k=rng.randint(10, 30))) for _ in range(count)]


def write_corpus(path):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in make_documents()))
    return path


def get_deterministic_fields(result):
    """Return the fields of a layer result that must be equal between runs with the same seed."""
    return result.model_dump(exclude={"seconds", "device"})


class InterruptingMonitor(Monitor):
    """Raises KeyboardInterrupt at progress report number `interrupt_at_report`, counted from 1.

    It requests a checkpoint after the preceding report. With a negative value it never interrupts,
    and its countdown measures the number of reports.
    """

    def __init__(self, interrupt_at_report):
        self.reports_until_interrupt = interrupt_at_report
        self.checkpoints = {}

    def report_progress(self, fraction):
        self.reports_until_interrupt -= 1
        if self.reports_until_interrupt == 0:
            raise KeyboardInterrupt

    def should_checkpoint(self):
        return self.reports_until_interrupt == 1

    def save_checkpoint(self, name, state):
        self.checkpoints[name] = state

    def load_checkpoint(self, name):
        return self.checkpoints.get(name)
