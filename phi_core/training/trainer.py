"""The training loop: phases of AdamW over a group, with checkpoints that resume exactly.

A step's batch and noise depend only on the seed and the step's index, so the parameters and the
optimiser's moments are the whole state. A single module is a group of one.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache

from phi_core.data.batches import Batch
from phi_core.data.micro_batches import BatchSplitter
from phi_core.progress import Monitor, ProgressCallback, scale_progress
from phi_core.schemas.sweep_results import CurvePoint
from phi_core.training.checkpoints import Checkpoint, TrainingPosition
from phi_core.training.members import Members
from phi_core.training.phase import Phase
from phi_core.training.step import StepRunner

CURVE_POINT_COUNT = 6

BatchProvider = Callable[[str, int], Batch]
"""Returns a step's batch, given a name that identifies the seed and phase, and the step's index."""


def make_epoch_batch_provider(batches: Sequence[Batch]) -> BatchProvider:
    """Iterate over `batches` repeatedly, in a new order for each epoch."""

    @lru_cache(maxsize=1)
    def shuffle_batches(epoch_seed: str) -> list[Batch]:
        return random.Random(epoch_seed).sample(batches, len(batches))

    def get_batch(name: str, step: int) -> Batch:
        epoch, index = divmod(step, len(batches))
        return shuffle_batches(f"{name} {epoch}")[index]

    return get_batch


class Trainer:
    """Trains all `members` on the same batches.

    Args:
        members: What is trained.
        get_batch: Provides the batches.
        seed: Determines the batch order and the noise, and names the checkpoints.
        evaluate_member: Returns a learning-curve point, given a member's position and the step.
        monitors: One for each member. It stores that member's checkpoints.
        splitter: Chooses the micro-batches. By default, a batch is split only if it does not fit.
    """

    def __init__(
        self,
        members: Members,
        get_batch: BatchProvider,
        seed: int | str,
        evaluate_member: Callable[[int, int], CurvePoint],
        monitors: Sequence[Monitor],
        splitter: BatchSplitter | None = None,
    ) -> None:
        self._members, self._get_batch, self._seed = members, get_batch, seed
        self._evaluate_member, self._monitors = evaluate_member, monitors
        self._splitter = splitter or BatchSplitter("training")
        self._checkpoint_name = f"seed-{seed}"
        self._curves: list[list[CurvePoint]] = [[] for _ in monitors]
        # The loop starts at the earliest checkpoint. A member whose checkpoint is later stays in
        # the batch, so that shapes do not change, and is overwritten when the loop reaches it.
        self._pending_checkpoints = {
            position: Checkpoint.parse(content)
            for position, monitor in enumerate(monitors)
            if (content := monitor.load_checkpoint(self._checkpoint_name))
        }

    def run(self, phases: Sequence[Phase], report: ProgressCallback) -> list[list[CurvePoint]]:
        """Train through `phases`, and return each member's learning curve."""
        first_phase_index, first_step = self._get_start_position()
        costs = [phase.steps * phase.step_cost for phase in phases]
        for index in range(first_phase_index, len(phases)):
            phase_report = scale_progress(
                report, sum(costs[:index]) / sum(costs), sum(costs[: index + 1]) / sum(costs)
            )
            completed_steps = first_step if index == first_phase_index else 0
            self._run_phase(phases[index], index, completed_steps, phase_report)
        return self._curves

    def _get_start_position(self) -> TrainingPosition:
        if len(self._pending_checkpoints) < self._members.size:
            return 0, 0
        return min(each.training_position for each in self._pending_checkpoints.values())

    def _run_phase(
        self, phase: Phase, index: int, completed_steps: int, report: ProgressCallback
    ) -> None:
        name = f"{self._seed} {index}"
        evaluation_steps = {
            phase.steps * point // CURVE_POINT_COUNT for point in range(1, CURVE_POINT_COUNT + 1)
        }
        runner = StepRunner(
            self._members,
            phase,
            completed_steps,
            self._splitter,
            check_cancelled=lambda: report(completed_steps / phase.steps),
        )
        with closing(runner):
            if completed_steps == 0:
                phase.on_start()
            self._restore_due_checkpoints(runner, (index, completed_steps))
            if phase.evaluation_enabled:
                self._extend_curves(step=0, only_empty=True)
            for step in range(completed_steps, phase.steps):
                if all(map(_has_diverged, self._curves)):
                    return
                step_seed = random.Random(f"{name} step {step}").getrandbits(62)
                runner.run_step(step, self._get_batch(name, step), step_seed)
                if phase.evaluation_enabled and step + 1 in evaluation_steps:
                    self._extend_curves(step + 1)
                self._restore_due_checkpoints(runner, (index, step + 1))
                if any(monitor.should_checkpoint() for monitor in self._monitors):
                    self._save_checkpoints(runner, (index, step + 1))
                report((step + 1) / phase.steps)

    def _list_active_positions(self) -> list[int]:
        """The members whose parameters are current, and not awaiting a checkpoint."""
        return [p for p in range(self._members.size) if p not in self._pending_checkpoints]

    def _extend_curves(self, step: int, *, only_empty: bool = False) -> None:
        for position in self._list_active_positions():
            curve = self._curves[position]
            if not _has_diverged(curve) and not (only_empty and curve):
                curve.append(self._evaluate_member(position, step))

    def _restore_due_checkpoints(self, runner: StepRunner, current: TrainingPosition) -> None:
        for position, checkpoint in list(self._pending_checkpoints.items()):
            if checkpoint.training_position == current:
                checkpoint.restore_member(self._members, runner.optimiser, position)
                self._curves[position] = checkpoint.curve
                del self._pending_checkpoints[position]

    def _save_checkpoints(self, runner: StepRunner, current: TrainingPosition) -> None:
        for position in self._list_active_positions():
            checkpoint = Checkpoint.read_member(
                self._members, runner.optimiser, position, current, self._curves[position]
            )
            self._monitors[position].save_checkpoint(self._checkpoint_name, checkpoint.serialize())


def _has_diverged(curve: list[CurvePoint]) -> bool:
    """Whether training gave a non-finite objective, from which no later step can recover."""
    return bool(curve) and curve[-1].step > 0 and curve[-1].objective is None
