"""Detect operators that make the host wait for the device. A CUDA graph cannot contain them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TRANSFERS = _aten._to_copy.default, _aten.copy_.default


class HostAccessDetector(TorchDispatchMode):
    """Collects in `operator_names` the operators that read `device`, or copy to or from it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type = device.type
        self.operator_names: set[str] = set()

    def _accesses_host(self, func: Any, tensors: list[Tensor]) -> bool:
        device_types = {tensor.device.type for tensor in tensors}
        if self._device_type not in device_types:
            return False
        if func in _TRANSFERS:
            return len(device_types) > 1
        if func is _aten.index.Tensor:  # Only a boolean index makes the shape depend on the data.
            return any(tensor.dtype == torch.bool for tensor in tensors)
        # `lift_fresh` marks `torch.tensor`, which copies its values from the host.
        return func is _aten.lift_fresh.default or bool(_DATA_DEPENDENT_TAGS & set(func.tags))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if self._accesses_host(func, tensors):
            self.operator_names.add(str(func))
        return result
