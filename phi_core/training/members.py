"""What the trainer optimises: one module that holds one or more independent members."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn


class Members(Protocol):
    """`LayerStack` and `SingleModule` implement this.

    Each parameter of `module` holds `size` equal, consecutive parts, one for each member.
    """

    @property
    def module(self) -> nn.Module: ...

    @property
    def size(self) -> int: ...

    def read_slice(self, name: str, stacked: Tensor, position: int) -> Tensor:
        """One member's part of `stacked`, which is shaped like `module`'s tensor `name`."""

    def write_slice(self, name: str, stacked: Tensor, position: int, value: Tensor) -> None:
        """Overwrite one member's part of `stacked` with `value`."""


@dataclass(frozen=True)
class SingleModule:
    """An ordinary module, as a group of one."""

    module: nn.Module
    size: int = 1

    def read_slice(self, name: str, stacked: Tensor, position: int) -> Tensor:
        return stacked.detach()

    def write_slice(self, name: str, stacked: Tensor, position: int, value: Tensor) -> None:
        stacked.detach().copy_(value)
