"""Train one depth with each part of the fast recipe changed, and compare the controls."""

import torch
from torch import Tensor, nn

from benchmarks.common import SMALL_MODEL, build_argument_parser, print_result
from phi_core import read_corpus
from phi_core.data.batches import Window
from phi_core.layers.fast import FastLayer
from phi_core.models.loading import ModelLoader
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.schemas.training_config import FastConfig
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.recipes import Fast


class ZeroInductionHead(nn.Module):
    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(latents), latents.new_zeros(*latents.shape[:-1], 2)


class LayerWithoutInductionHead(FastLayer):
    def __init__(self, **config: int) -> None:
        super().__init__(**config)
        self.prior.recall = ZeroInductionHead()


class WithoutInductionHead(Fast):
    def create_layer(self, width: int, latent_size: int) -> FastLayer:
        return LayerWithoutInductionHead(**super().create_layer(width, latent_size).config)


class WithoutControlAugmentation(Fast):
    def augment_windows(self, windows: list[Window]) -> list[Window]:
        return windows


VARIANTS = {
    "default": Fast(),
    "no gain": Fast(FastConfig(gain_learning_rate=0)),  # The gain starts as the identity.
    "no induction head": WithoutInductionHead(),
    "larger prior": Fast(FastConfig(prior_width=384, prior_blocks=2)),
    "no control augmentation": WithoutControlAugmentation(),
}


def main() -> None:
    arguments = build_argument_parser(__doc__)
    arguments.add_argument("corpus", nargs="+")
    arguments.add_argument("--model", default=SMALL_MODEL)
    arguments.add_argument("--layer", type=int, default=23)
    arguments.add_argument("--budget", default="standard")
    arguments.add_argument("--steps", type=int)
    options = arguments.parse_args()
    spec = SweepSpec(
        model=options.model, layers=[options.layer], budget=options.budget, steps=options.steps
    )
    model, corpus, blob_store = ModelLoader().load(spec.model), read_corpus(*options.corpus), {}
    for name, recipe in VARIANTS.items():
        result, _ = SweepRunner(spec, model, corpus, blob_store, recipe=recipe).train(options.layer)
        print_result(
            variant=name,
            **result.model_dump(include={"verdict", "objective", "automata_partial_r", "seconds"}),
            **{kind: control.ratio for kind, control in result.controls.items()},
        )


if __name__ == "__main__":
    main()
