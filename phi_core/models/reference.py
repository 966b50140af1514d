"""Compute the fp32 logits of a bf16 model, with one module in fp32 at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from phi_core.models.files import ModelFiles
from phi_core.models.shape import build_model, translate_load_errors
from phi_core.models.weights import open_checkpoint


def _list_tensors(module: nn.Module, *, recurse: bool = True) -> list[Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


def _get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return all parameters and buffers. A tied weight appears under each of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(chain(parameters, module.named_buffers(remove_duplicate=False)))


class _Fp32Reader:
    """Reads named tensors as an fp32 load would, with transformers' renaming and fusing."""

    def __init__(self, files: ModelFiles, state_dict: dict[str, Any]) -> None:
        self._name = files.name
        # Buffers are not on the meta device, because some are computed and not stored.
        with init_empty_weights(include_buffers=False):
            self._model = build_model(files, torch.float32)
        self._empty_tensors = _get_named_tensors(self._model)
        transforms: list[Any] = get_model_conversion_mapping(self._model)
        self._load_config = LoadStateDictConfig(dtype=torch.float32, weight_mapping=transforms)
        renamings = [rule for rule in transforms if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in transforms if isinstance(rule, WeightConverter)]
        self._sources: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, lazy_tensor in state_dict.items():
            name, _ = rename_source_key(
                key, renamings, converters, self._model.base_model_prefix, self._empty_tensors
            )
            self._sources[name if name in self._empty_tensors else key][key] = lazy_tensor

    def read_tensors(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Return, in host memory, those of `names` that are stored or are computed buffers."""
        sources = {key: value for name in names for key, value in self._sources[name].items()}
        if sources:
            with translate_load_errors(self._name):
                convert_and_load_state_dict_in_model(self._model, sources, self._load_config)
        tensors = _get_named_tensors(self._model)
        for name, empty_tensor in self._empty_tensors.items():
            if tensors[name] is not empty_tensor:  # Drops the model's reference to the data.
                module_name, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(module_name), attribute, empty_tensor)
        return {
            name: tensors[name].detach()
            for name in names
            if name in tensors and not tensors[name].is_meta
        }


def _find_stages(module: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """Yield the blocks, and the largest callable modules outside them, such as the embedding."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if module in blocks or not (is_container or blocks[0] in module.modules()):
        yield module
    else:
        for child in module.children():
            yield from _find_stages(child, blocks)


@contextmanager
def _replace_data(replacements: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Temporarily set the data of the first tensor of each pair to the second."""
    with ExitStack() as stack:
        for tensor, data in replacements:
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = data
        yield


class Fp32Reference:
    """Runs a bf16 model in fp32. The extra memory is that of its largest block or embedding.

    Args:
        model: The transformers model, before an adapter changes its parameters' names.
        blocks: The model's blocks.
        files: The files from which `model` was loaded.
    """

    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module], files: ModelFiles) -> None:
        self._blocks, self._files = list(blocks), files
        self._names: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in _get_named_tensors(model).items():
            self._names[tensor].append(name)

    @torch.no_grad()
    def compute_logits(self, model: nn.Module, ids: Tensor) -> Tensor:
        """Return fp32 logits [batch, time, vocab] for `ids` [batch, time].

        `model` is the constructor's model, or an unmerged adapter around it. It is left unchanged.
        """
        # Subclasses hold packed quantized weights, whose dtype is only a storage type.
        bf16_data = {
            tensor: tensor.data
            for tensor in _list_tensors(model)
            if tensor.dtype == torch.bfloat16 and type(tensor) in (Tensor, nn.Parameter)
        }
        with open_checkpoint(self._files) as state_dict, ExitStack() as stack:
            reader = _Fp32Reader(self._files, state_dict)

            def load_fp32(tensors: Iterable[Tensor]) -> Any:
                data = {tensor: bf16_data[tensor] for tensor in tensors if tensor in bf16_data}
                return _replace_data(self._read_fp32_data(reader, data))

            stages = list(_find_stages(model, self._blocks))
            stage_tensors = {tensor for stage in stages for tensor in _list_tensors(stage)}
            stack.enter_context(load_fp32(bf16_data.keys() - stage_tensors))
            # Models cast activations to the dtype of a weight in another module, so inactive
            # weights must report fp32 too. An expanded scalar takes no memory.
            placeholders = (
                (tensor, torch.full((), torch.nan, device=tensor.device).expand(tensor.shape))
                for tensor in bf16_data.keys() & stage_tensors
            )
            stack.enter_context(_replace_data(placeholders))
            running_stage = stack.enter_context(ExitStack())

            def enter_stage(stage: nn.Module, _args: Any) -> None:
                running_stage.enter_context(load_fp32(_list_tensors(stage)))

            for stage in stages:
                stack.enter_context(stage.register_forward_pre_hook(enter_stage))
                stack.enter_context(stage.register_forward_hook(lambda *_: running_stage.close()))
            logits: Tensor = model(input_ids=ids, use_cache=False).logits
        return logits

    def _read_fp32_data(
        self, reader: _Fp32Reader, bf16_data: dict[Tensor, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each tensor with its stored value, if that rounds to the bf16 value in use.

        Otherwise, as for a weight that an adapter has replaced, the bf16 value is upcast.
        """
        stored = reader.read_tensors([name for tensor in bf16_data for name in self._names[tensor]])
        for tensor, data in bf16_data.items():
            values = (
                stored.pop(name).to(data.device) for name in self._names[tensor] if name in stored
            )
            exact_value = next((value for value in values if value.bfloat16().equal(data)), None)
            yield tensor, (data if exact_value is None else exact_value).float()
