"""Does memorised text score low?

A copy of the model is fine-tuned until it knows half of some passages by heart. The other half,
drawn at random from the same file, is the matched control. Layers are then trained in that copy
on another corpus: as usual, with a larger prior, and with passages added to the layer's own text.
Those come from both halves, which tells the model's memory from the prior's.
"""

import random
import tempfile
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers

from benchmarks.common import build_argument_parser, print_result
from benchmarks.kinds_of_text import PASSAGE_COUNT, read_passages
from phi_core import read_corpus
from phi_core.data.batches import Window
from phi_core.data.tokenizer import TextTokenizer
from phi_core.data.windows import draw_windows
from phi_core.intervals import estimate_bootstrap_interval
from phi_core.models.devices import has_fast_bf16
from phi_core.models.loading import ModelLoader
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.schemas.training_config import FastConfig
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.recipes import Fast

TOKENS, EPOCHS, COPIES = 95, 24, 8


@dataclass(frozen=True)
class ExtraDataRecipe(Fast):
    extra: tuple[Window, ...] = field(default=(), hash=False)

    def augment_windows(self, windows: list[Window]) -> list[Window]:
        return super().augment_windows(windows) + list(self.extra)


def memorise(
    name: str,
    windows: list[Window],
    replay_windows: list[Window],
    tokenizer: TextTokenizer,
    directory: str,
) -> None:
    """Each batch also has `replay_windows`, without which the loss on other text rises."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.get_input_embeddings().requires_grad_(False)
    optimiser = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-4, fused=True
    )
    ids, replay = (
        torch.tensor([[tokenizer.start_token_id, *window] for window in part])
        for part in (windows, replay_windows)
    )
    for _ in range(EPOCHS):
        for memorised in ids[torch.randperm(len(ids))].split(4):
            batch = torch.cat([memorised, replay[torch.randperm(len(replay))[:4]]])
            with torch.autocast("cpu", enabled=has_fast_bf16(torch.device("cpu"))):
                model(input_ids=batch, labels=batch).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    model.save_pretrained(directory)
    tokenizer.hf_tokenizer.save_pretrained(directory)


def main() -> None:
    arguments = build_argument_parser(__doc__)
    arguments.add_argument("passages", help="A file that is not part of the corpus.")
    arguments.add_argument("corpus", nargs="+")
    arguments.add_argument("--model", default="distilbert/distilgpt2")
    arguments.add_argument("--layer", type=int, default=4)
    arguments.add_argument("--budget", default="standard")
    arguments.add_argument("--steps", type=int)
    options = arguments.parse_args()
    tokenizer = TextTokenizer(transformers.AutoTokenizer.from_pretrained(options.model))
    windows = [
        ids[:TOKENS]
        for ids in tokenizer.encode_texts(read_passages(options.passages)[:PASSAGE_COUNT])
    ]
    random.Random(0).shuffle(windows)
    memorised, unmemorised = windows[::2], windows[1::2]
    corpus = read_corpus(*options.corpus)
    drawn, _ = draw_windows(corpus, tokenizer, TOKENS + 1, 100_000, 32)
    with tempfile.TemporaryDirectory() as directory:
        memorise(
            options.model,
            memorised,
            [window for window in drawn if len(window) == TOKENS],
            tokenizer,
            directory,
        )
        model = ModelLoader().load(directory)
    spec = SweepSpec(
        model=options.model,
        layers=[options.layer],
        budget=options.budget,
        steps=options.steps,
        context=TOKENS + 1,
    )
    blob_store: dict[str, bytes] = {}
    variants = {
        "default": Fast(),
        "larger prior": Fast(FastConfig(prior_width=384, prior_blocks=2)),
        "both halves in the layer's text": ExtraDataRecipe(extra=tuple(windows) * COPIES),
    }
    for name, recipe in variants.items():
        result, instrument = SweepRunner(spec, model, corpus, blob_store, recipe=recipe).train(
            options.layer
        )
        (memorised_phi, memorised_loss), (unmemorised_phi, unmemorised_loss) = (
            np.array([(score.phi, score.loss) for score in scores]).T
            for half in (memorised, unmemorised)
            for scores in [
                instrument.score(tokenizer.hf_tokenizer.batch_decode(half), allow_flagged=True)
            ]
        )
        print_result(
            variant=name,
            verdict=result.verdict,
            memorised={"phi": memorised_phi.mean(), "loss": memorised_loss.mean()},
            unseen={"phi": unmemorised_phi.mean(), "loss": unmemorised_loss.mean()},
            ratio=estimate_bootstrap_interval(
                lambda a, b: a.mean(-1) / b.mean(-1), memorised_phi, unmemorised_phi
            ),
        )


if __name__ == "__main__":
    main()
