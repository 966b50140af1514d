"""Store a sweep's windows and statistics under a key that is a hash of their inputs."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from safetensors.torch import load, save

from phi_core.data.batches import Batch, Window
from phi_core.models.hooked_model import HookedModel
from phi_core.progress import ProgressCallback, ignore_progress
from phi_core.training.statistics import Statistics, gather_statistics

VERSION = 2
"""Raise this when the same inputs would give other windows or statistics."""


class WindowSplit(NamedTuple):
    training: list[Window]
    heldout: list[Window]


class BlobStore(Protocol):
    """Maps names to bytes. A dict implements it."""

    def get(self, name: str, /) -> bytes | None: ...
    def __setitem__(self, name: str, content: bytes, /) -> None: ...
    def __contains__(self, name: str, /) -> bool: ...


def compute_content_key(*inputs: object) -> str:
    """A hash of `VERSION` and the `repr` of `inputs`."""
    return hashlib.sha256(repr((VERSION, *inputs)).encode()).hexdigest()[:32]


class PreparedData:
    """The files under `prepared/KEY/`. A missing file is computed and stored on first use."""

    def __init__(self, blob_store: BlobStore, key: str) -> None:
        self._blob_store, self.key = blob_store, key

    def load_windows(self, draw: Callable[[], tuple[list[Window], list[Window]]]) -> WindowSplit:
        """Return the stored windows, or store and return those of `draw`."""
        name = f"prepared/{self.key}/windows.safetensors"
        if content := self._blob_store.get(name):
            tensors = load(content)
            windows = [ids.tolist() for ids in tensors["ids"].split(tensors["lengths"].tolist())]
            training_count = int(tensors["train"])
            return WindowSplit(windows[:training_count], windows[training_count:])
        training, heldout = draw()
        self._blob_store[name] = save(
            {
                "ids": torch.tensor(list(chain(*training, *heldout)), dtype=torch.int32),
                "lengths": torch.tensor([len(window) for window in training + heldout]),
                "train": torch.tensor(len(training)),
            }
        )
        return WindowSplit(training, heldout)

    def _get_statistics_name(self, layer_index: int) -> str:
        return f"prepared/{self.key}/statistics-{layer_index}.safetensors"

    def store_statistics(
        self,
        model: HookedModel,
        batches: Sequence[Batch],
        layer_indices: Sequence[int],
        report: ProgressCallback,
    ) -> None:
        """Compute the statistics of those of the ascending `layer_indices` that are not stored."""
        missing_indices = [
            index
            for index in layer_indices
            if self._get_statistics_name(index) not in self._blob_store
        ]
        for index, statistics in gather_statistics(model, batches, missing_indices, report):
            tensors = {name: tensor.cpu() for name, tensor in vars(statistics).items()}
            self._blob_store[self._get_statistics_name(index)] = save(tensors)

    def load_statistics(
        self, model: HookedModel, batches: Sequence[Batch], layer_index: int
    ) -> Statistics:
        """The statistics of one layer, on the model's device."""
        # A loop, since deleting another sweep with the same key can remove the file at any time.
        while not (content := self._blob_store.get(self._get_statistics_name(layer_index))):
            self.store_statistics(model, batches, [layer_index], ignore_progress)
        tensors = load(content)
        return Statistics(**{name: tensor.to(model.device) for name, tensor in tensors.items()})
