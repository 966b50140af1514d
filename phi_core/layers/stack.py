"""Several PHi layers of one class as a single module with stacked parameters.

The stacked module is an instance of the layers' own class, so it runs the same code. Its inputs
and outputs have one more leading axis, `[layers, batch, time, features]`. No parameter is shared,
so each layer's gradient depends on its own rows only.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from phi_core.layers.base import PhiLayer

CUDA_LATENT_MULTIPLE = 64
"""Tensor cores need aligned matrix sizes, so the latent size is padded to a multiple of this."""


class StackedLinear(nn.Module):
    """One `nn.Linear` for each layer. `weight` is [layers, inputs, outputs]."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        flat_inputs = inputs.flatten(1, -2)
        if self.bias is None:
            outputs = torch.bmm(flat_inputs, self.weight)
        else:
            outputs = torch.baddbmm(self.bias.flatten(1, -2), flat_inputs, self.weight)
        return torch.unflatten(outputs, 1, inputs.shape[1:-1])


class StackedRMSNorm(nn.Module):
    """One `nn.RMSNorm` for each layer. `weight` is [layers, 1, 1, features]."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.eps

    def forward(self, inputs: Tensor) -> Tensor:
        return F.rms_norm(inputs, inputs.shape[-1:], eps=self.eps) * self.weight


def get_padded_latent_size(latent_sizes: Sequence[int], width: int, device: torch.device) -> int:
    """The latent size of a stack of layers with `latent_sizes`. It never exceeds `width`."""
    multiple = CUDA_LATENT_MULTIPLE if device.type == "cuda" else 1
    return min(width, -(-max(latent_sizes) // multiple) * multiple)


class LayerStack:
    """Copies `layers` into one trainable `module`, and copies single layers out of it.

    Latent dimensions beyond a layer's own are zero in every parameter, and are masked, so they
    receive no gradient. The `position` of a layer is its index in `layers`.
    """

    def __init__(self, layers: Sequence[PhiLayer], device: torch.device) -> None:
        self.size = len(layers)
        self._layer_class = type(layers[0])
        self._configs = [layer.config for layer in layers]
        self._latent_sizes = [layer.latent for layer in layers]
        self._shapes = [
            {name: tensor.shape for name, tensor in layer.state_dict().items()} for layer in layers
        ]
        config = layers[0].config
        if "latent" in config:
            padded_size = get_padded_latent_size(self._latent_sizes, config["width"], device)
            config = config | {"latent": padded_size}
        self.module = self._build_empty_layer(config)
        self._padded_shapes = {name: t.shape for name, t in self.module.state_dict().items()}
        self._transposed_names = {
            f"{name}.weight"
            for name, child in self.module.named_modules()
            if isinstance(child, nn.Linear)
        }
        self._allocate_stacked_tensors(device)
        stacked_tensors = self.module.state_dict()
        for position, layer in enumerate(layers):
            for name, value in layer.state_dict().items():
                self.write_slice(name, stacked_tensors[name], position, value)

    def _build_empty_layer(self, config: dict[str, int]) -> PhiLayer:
        with torch.device("meta"):
            return self._layer_class(**config)

    def _get_stacked_shape(self, name: str) -> tuple[int, ...]:
        shape = self._padded_shapes[name]
        if name in self._transposed_names:
            return self.size, *reversed(shape)
        if len(shape) == 2:
            return self.size, *shape
        return self.size, 1, 1, shape.numel()  # Broadcasts over batch and time.

    def _allocate_stacked_tensors(self, device: torch.device) -> None:
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            owner_name, _, attribute = name.rpartition(".")
            zeros = torch.zeros(self._get_stacked_shape(name), device=device)
            stacked = nn.Parameter(zeros) if isinstance(tensor, nn.Parameter) else zeros
            setattr(self.module.get_submodule(owner_name), attribute, stacked)
        for name, child in list(self.module.named_modules()):
            if isinstance(child, nn.Linear):
                self.module.set_submodule(name, StackedLinear(child))
            elif isinstance(child, nn.RMSNorm):
                self.module.set_submodule(name, StackedRMSNorm(child))
        if min(self._latent_sizes) < self.module.latent:
            sizes = torch.tensor(self._latent_sizes, device=device).view(-1, 1, 1, 1)
            dimensions = torch.arange(self.module.latent, device=device)
            self.module.latent_mask = (dimensions < sizes).float()

    def _view_slice(self, name: str, stacked: Tensor, position: int) -> Tensor:
        """A view of one layer's values, without padding, in the element order of its own tensor."""
        view = stacked.detach()[position]
        view = view.mT if name in self._transposed_names else view.view(self._padded_shapes[name])
        padded_size, latent_size = self.module.latent, self._latent_sizes[position]
        for axis in reversed(range(view.ndim)):
            if view.shape[axis] != self._shapes[position][name][axis]:
                # An axis can concatenate several latent vectors, such as a mean and a variance.
                view = view.unflatten(axis, (-1, padded_size)).narrow(axis + 1, 0, latent_size)
        return view

    def read_slice(self, name: str, stacked: Tensor, position: int) -> Tensor:
        """Copy one layer's part out of `stacked`, which is shaped like `module`'s tensor `name`."""
        view = self._view_slice(name, stacked, position)
        return view.clone(memory_format=torch.contiguous_format).view(self._shapes[position][name])

    def write_slice(self, name: str, stacked: Tensor, position: int, value: Tensor) -> None:
        """The inverse of `read_slice`. The padding is reset to zero."""
        stacked.detach()[position].zero_()
        view = self._view_slice(name, stacked, position)
        view.copy_(value.reshape(view.shape))

    def export_layer(self, position: int) -> PhiLayer:
        """An independent copy of the layer at `position`, with its current parameters."""
        layer = self._build_empty_layer(self._configs[position])
        tensors = {
            name: self.read_slice(name, stacked, position)
            for name, stacked in self.module.state_dict().items()
        }
        layer.load_state_dict(tensors, assign=True)
        return layer
