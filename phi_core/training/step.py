"""One optimiser step. Nothing here reads a value from the device."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from phi_core.data.batches import Batch
from phi_core.data.micro_batches import BatchSplitter
from phi_core.training.checkpoints import MOMENT_NAMES
from phi_core.training.cuda_graphs import CapturedBackward, capture_backward_passes
from phi_core.training.members import Members
from phi_core.training.phase import Phase


@contextmanager
def _allow_tf32(device: torch.device) -> Iterator[None]:
    """Let fp32 matrix products on CUDA use TF32. Evaluation, outside this context, does not."""
    previous_precision = torch.get_float32_matmul_precision()
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


class StepRunner:
    """Runs the steps of `phase`, starting after `completed_steps`, and owns their optimiser."""

    def __init__(
        self,
        members: Members,
        phase: Phase,
        completed_steps: int,
        splitter: BatchSplitter,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._members, self._phase, self._splitter = members, phase, splitter
        self._check_cancelled = check_cancelled
        parameters = list(members.module.parameters())
        self._device = parameters[0].device
        self._generator = torch.Generator(self._device)
        # A CUDA graph writes to fixed addresses, so the gradients are allocated once.
        self._gradients = [torch.zeros_like(parameter) for parameter in parameters]
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient
        self.optimiser = self._build_optimiser(completed_steps)
        self._graphs: dict[Hashable, CapturedBackward] | None = None

    def _build_optimiser(self, completed_steps: int) -> torch.optim.Optimizer:
        groups = [dict(group) for group in self._phase.parameter_groups]
        optimiser = torch.optim.AdamW(
            groups, betas=self._phase.optimiser.betas, weight_decay=0, fused=True
        )
        for group in groups:
            for parameter in group["params"]:
                # Allocated now, so that a checkpoint can be restored into one member's part.
                optimiser.state[parameter] = {
                    "step": torch.full((), float(completed_steps), device=self._device),
                    **{moment: torch.zeros_like(parameter) for moment in MOMENT_NAMES},
                }
        return optimiser

    def _capture_graphs(self) -> dict[Hashable, CapturedBackward]:
        loss = self._phase.loss
        if not self._phase.static_batches:
            return {}
        examples = {
            loss.get_signature(batch, rows): (batch, rows)
            for batch in self._phase.static_batches
            for rows in self._splitter.split_rows(*batch.ids.shape)
        }
        example_inputs = {
            signature: loss.prepare_inputs(batch, rows, self._generator)
            for signature, (batch, rows) in examples.items()
        }
        return capture_backward_passes(loss, example_inputs, self._device, self._check_cancelled)

    def _accumulate_gradients(self, batch: Batch, seed: int) -> None:
        loss = self._phase.loss
        # After an out-of-memory error the micro-batches change, so the graphs are captured again.
        graphs, self._graphs = self._graphs, None
        if graphs is None:
            graphs = self._capture_graphs()
        torch._foreach_zero_(self._gradients)
        for rows in self._splitter.split_rows(*batch.ids.shape):
            graph = graphs.get(loss.get_signature(batch, rows)) if graphs else None
            inputs = loss.prepare_inputs(batch, rows, self._generator.manual_seed(seed))
            if graph:
                graph.replay(inputs)
            else:
                torch.autograd.backward(loss.compute(inputs))
        self._graphs = graphs

    def _clip_gradients(self) -> None:
        """Scale each member's gradient by its own norm, so that no member affects another."""
        by_member = [gradient.view(self._members.size, -1) for gradient in self._gradients]
        norms = torch.stack([gradient.norm(dim=1) for gradient in by_member]).norm(dim=0)
        scale = (self._phase.optimiser.max_gradient_norm / (norms + 1e-6)).clamp(max=1)[:, None]
        for gradient in by_member:
            gradient.mul_(scale)

    def run_step(self, step: int, batch: Batch, seed: int) -> None:
        """Update the parameters on `batch`, with random numbers that depend on `seed` only."""
        multiplier = self._phase.get_lr_multiplier(step)
        groups = zip(self.optimiser.param_groups, self._phase.parameter_groups, strict=True)
        for group, configured_group in groups:
            group["lr"] = configured_group["lr"] * multiplier
        with _allow_tf32(self._device):
            self._splitter.run_with_retry(lambda: self._accumulate_gradients(batch, seed))
        self._clip_gradients()
        self.optimiser.step()

    def close(self) -> None:
        """Free the graphs, the gradients and the optimiser's state."""
        self._graphs, self._gradients = None, []
        self.optimiser.state.clear()
        self._members.module.zero_grad()
