"""A network trained from scratch together with its PHi layer, or without one as a baseline."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from phi_core.data.batches import Batch
from phi_core.layers.gaussian import Gaussian, compute_kl_divergence
from phi_core.layers.objective import compute_objective
from phi_core.models.devices import has_fast_bf16
from phi_core.schemas.automata_presets import Preset
from phi_core.schemas.choices import Architecture
from phi_core.studies.languages import START_TOKEN_ID, Sample, TaskSampler
from phi_core.studies.networks import Network, build_phi_layer
from phi_core.training.phase import Loss, Phase, StepInputs
from phi_core.training.trainer import BatchProvider

WEIGHT_DECAY = 0.05
PRIOR_WEIGHT_DECAY = 0.01
PRIOR_STEP_COST = 0.7
"""The time of a prior-only step relative to a joint step, for progress reports."""


def build_batch(samples: Sequence[Sample], context: int, device: torch.device) -> Batch:
    """Prepend the start token, truncate to `context` tokens and pad to the longest sample."""
    windows = [sample.token_ids[: context - 1] for sample in samples]
    length = 1 + max(map(len, windows))
    return Batch.from_windows(windows, list(range(len(windows))), length, START_TOKEN_ID, device)


def make_online_batch_provider(
    sampler: TaskSampler, preset: Preset, device: torch.device
) -> BatchProvider:
    """A provider that generates new perturbed samples at every step."""

    def get_batch(phase_name: str, step: int) -> Batch:
        # Only the last word of phase_name identifies the phase. The words before it identify the
        # model, and are dropped so that all models of a study train on the same samples.
        rng = random.Random(f"{sampler.seed} {phase_name.split()[-1]} {step}")
        sample_indices = range(step * preset.batch_size, (step + 1) * preset.batch_size)
        tasks = [preset.task_cycle[index % len(preset.task_cycle)] for index in sample_indices]
        samples = [sampler.draw_sample(task, rng, perturbed=True) for task in tasks]
        return build_batch(samples, preset.context, device)

    return get_batch


def compute_contrastive_loss(posterior: Gaussian, latents: Tensor, mask: Tensor) -> Tensor:
    """The cross-entropy of matching each latent to its posterior, among the batch's at that time.

    `posterior` and `latents` are [batch, time, latent]. `mask` and the result are [batch, time];
    both are zero at padding.
    """
    mean, log_var, latents = (tensor.transpose(0, 1) for tensor in (*posterior, latents))
    precision = (-log_var).exp()
    posterior_term = (mean.square() * precision + log_var).sum(-1)[:, None]
    # [time, latent row, posterior row]. Expanding (latent - mean)^2 gives two matrix products.
    cross_term = latents @ (mean * precision).mT
    log_density = cross_term - 0.5 * (latents.square() @ precision.mT + posterior_term)
    log_density = log_density.masked_fill(mask.T[:, None] == 0, -1e30)
    return -log_density.log_softmax(-1).diagonal(dim1=1, dim2=2).T * mask


@dataclass(frozen=True)
class ForwardOutput:
    """Per-token outputs, in nats. `time` counts the start token, at position 0."""

    log_probs: Tensor
    """[batch, time - 2, vocabulary]: the predictions made at positions 1 to time - 2."""
    loss: Tensor
    """[batch, time - 2]: the next-token loss, zero at padding."""
    phi: Tensor
    """[batch, time - 1], zero at padding."""
    contrastive_loss: Tensor
    """[batch, time - 1], zero at padding."""


class JointlyTrainedModel(nn.Module):
    """A network with a PHi layer after block `layer_index`. None gives the baseline model.

    Models with the same `seed` have the same initial network weights. The attribute names
    `network` and `layer` are tensor keys in stored checkpoints.
    """

    def __init__(
        self, architecture: Architecture, preset: Preset, layer_index: int | None, seed: int
    ) -> None:
        super().__init__()
        self.preset, self.layer_index = preset, layer_index or 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.network = Network(architecture, preset)
            self.layer = None if layer_index is None else build_phi_layer(architecture, preset)

    def prepare_inputs(self, batch: Batch, rows: slice, generator: torch.Generator) -> StepInputs:
        """The inputs of `forward` for the micro-batch `rows` of `batch`."""
        inputs = {
            "ids": batch.ids[rows],
            "mask": batch.mask[rows],
            "batch_token_count": batch.mask.sum(),
        }
        if self.layer:
            inputs["noise"] = self.layer.draw_noise(batch.ids, generator)[rows]
        return inputs

    @staticmethod
    def _enable_autocast(device: torch.device) -> torch.autocast:
        """On a GPU, matrix products run in bf16. The residual stream and the losses stay fp32."""
        enabled = device.type == "cuda" and has_fast_bf16(device)
        return torch.autocast(device.type, torch.bfloat16, enabled=enabled)

    def _encode_inputs(self, inputs: StepInputs) -> tuple[Tensor, Gaussian, Tensor]:
        """The hidden states that enter the PHi layer, the posterior, and the sampled latents."""
        assert self.layer
        with self._enable_autocast(inputs["ids"].device):
            hidden_states = self.network.compute_hidden_states(inputs["ids"], self.layer_index)
            posterior = self.layer.compute_posterior(hidden_states[:, 1:])
        return hidden_states, posterior, posterior.sample(inputs["noise"])

    def _compute_phi(self, posterior: Gaussian, latents: Tensor, mask: Tensor) -> Tensor:
        assert self.layer
        with self._enable_autocast(mask.device):
            prior = self.layer.prior(latents)
        return compute_kl_divergence(posterior, prior) * mask

    def forward(self, inputs: StepInputs) -> ForwardOutput:
        ids, mask = inputs["ids"], inputs["mask"]
        phi = contrastive_loss = torch.zeros_like(mask)
        if self.layer:
            hidden_states, posterior, latents = self._encode_inputs(inputs)
            phi = self._compute_phi(posterior, latents, mask)
            if self.preset.contrastive:
                contrastive_loss = compute_contrastive_loss(posterior, latents, mask)
            hidden_states = self.layer.reconstruct_states(hidden_states, latents)
        with self._enable_autocast(ids.device):
            if not self.layer:
                hidden_states = self.network.compute_hidden_states(ids, self.layer_index)
            logits = self.network.compute_logits(hidden_states, self.layer_index)
        log_probs = logits[:, 1:-1].float().log_softmax(-1)
        flat_loss = F.nll_loss(log_probs.flatten(0, 1), ids[:, 2:].flatten(), reduction="none")
        loss = flat_loss.view(len(ids), -1) * mask[:, 1:]
        return ForwardOutput(log_probs, loss, phi, contrastive_loss)

    def _compute_joint_loss(self, inputs: StepInputs) -> Tensor:
        output, preset = self.forward(inputs), self.preset
        objective = compute_objective(
            output.loss.sum(), output.phi.sum(), preset.kl_weight, preset.width
        )
        contrastive_term = preset.contrastive * output.contrastive_loss.sum()
        return (objective + contrastive_term) / inputs["batch_token_count"]

    def _compute_prior_loss(self, inputs: StepInputs) -> Tensor:
        with torch.no_grad():
            _, posterior, latents = self._encode_inputs(inputs)
        phi = self._compute_phi(posterior, latents, inputs["mask"])
        return phi.sum() / inputs["batch_token_count"] / self.preset.width

    def build_phases(self) -> list[Phase]:
        """Joint training, then prior-only training if the preset has steps for it."""
        preset = self.preset
        prior_parameters = list(self.layer.prior.parameters()) if self.layer else []
        other_parameters = [
            parameter
            for name, parameter in self.named_parameters()
            if not name.startswith("layer.prior")
        ]

        def build_group(parameters: list[nn.Parameter], weight_decay: float) -> dict[str, object]:
            return {"params": parameters, "lr": preset.learning_rate, "weight_decay": weight_decay}

        joint_groups = [
            build_group(other_parameters, WEIGHT_DECAY),
            build_group(prior_parameters, PRIOR_WEIGHT_DECAY),
        ]
        joint_phase = Phase(preset.steps, joint_groups, _ModelLoss(self, self._compute_joint_loss))
        prior_steps = round(preset.prior_steps_fraction * preset.steps)
        if not (prior_parameters and prior_steps):
            return [joint_phase]
        # The posterior changes throughout joint training, so the prior is then fitted to the final
        # posterior, with the network and the posterior frozen.
        prior_phase = Phase(
            prior_steps,
            [build_group(prior_parameters, PRIOR_WEIGHT_DECAY)],
            _ModelLoss(self, self._compute_prior_loss),
            step_cost=PRIOR_STEP_COST,
            evaluation_enabled=False,
        )
        return [joint_phase, prior_phase]


@dataclass(frozen=True)
class _ModelLoss(Loss):
    """Adapts one of `model`'s loss methods to the trainer's `Loss` interface."""

    model: JointlyTrainedModel
    compute_loss: Callable[[StepInputs], Tensor]

    def prepare_inputs(self, batch: Batch, rows: slice, generator: torch.Generator) -> StepInputs:
        return self.model.prepare_inputs(batch, rows, generator)

    def compute(self, inputs: StepInputs) -> Tensor:
        return self.compute_loss(inputs)
