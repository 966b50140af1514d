"""The checkpoint of one member of a group. It does not depend on the other members.

A checkpoint is a safetensors file with `layer.NAME` for each parameter and buffer,
`optimiser.INDEX.MOMENT` for each optimised parameter, and `place`: the UTF-8 bytes of the JSON
list `[phase index, completed steps, learning curve]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import TypeAdapter
from safetensors.torch import load, save
from torch import Tensor

from phi_core.schemas.sweep_results import CurvePoint
from phi_core.training.members import Members

_TRAINER_STATE = TypeAdapter(tuple[int, int, list[CurvePoint]])
_TRAINER_STATE_KEY = "place"
MOMENT_NAMES = ("exp_avg", "exp_avg_sq")

TrainingPosition = tuple[int, int]
"""A phase's index, and the number of its steps that are complete."""


def _iterate_tensors(
    members: Members, optimiser: torch.optim.Optimizer
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield (key in the file, name in the module, tensor of the whole group)."""
    for name, tensor in members.module.state_dict().items():
        yield f"layer.{name}", name, tensor
    names = {parameter: name for name, parameter in members.module.named_parameters()}
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    for index, parameter in enumerate(parameters):
        for moment in MOMENT_NAMES:
            yield (
                f"optimiser.{index}.{moment}",
                names[parameter],
                optimiser.state[parameter][moment],
            )


@dataclass(frozen=True)
class Checkpoint:
    training_position: TrainingPosition
    curve: list[CurvePoint]
    tensors: dict[str, Tensor]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        tensors = load(content)
        trainer_state = bytes(tensors.pop(_TRAINER_STATE_KEY).tolist())
        phase_index, step, curve = _TRAINER_STATE.validate_json(trainer_state)
        return cls((phase_index, step), curve, tensors)

    @classmethod
    def read_member(
        cls,
        members: Members,
        optimiser: torch.optim.Optimizer,
        position: int,
        training_position: TrainingPosition,
        curve: list[CurvePoint],
    ) -> Self:
        """Copy the state of the member at `position` to the host."""
        tensors = {
            key: members.read_slice(name, tensor, position).cpu().contiguous()
            for key, name, tensor in _iterate_tensors(members, optimiser)
        }
        return cls(training_position, curve, tensors)

    def serialize(self) -> bytes:
        trainer_state = _TRAINER_STATE.dump_json((*self.training_position, self.curve))
        encoded_state = torch.tensor(list(trainer_state), dtype=torch.uint8)
        return save(self.tensors | {_TRAINER_STATE_KEY: encoded_state})

    def restore_member(
        self, members: Members, optimiser: torch.optim.Optimizer, position: int
    ) -> None:
        """Overwrite the parameters and moments of the member at `position`."""
        for key, name, tensor in _iterate_tensors(members, optimiser):
            members.write_slice(name, tensor, position, self.tensors[key])
