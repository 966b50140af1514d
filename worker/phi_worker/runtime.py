"""The state that the child process keeps between tasks, and shares among the runners."""

import gc
from collections.abc import Callable

import torch

from phi_common.settings import Settings
from phi_core.errors import InputError
from phi_core.instruments.instrument import Instrument
from phi_core.models.loading import LoadedModel, ModelLoader
from phi_core.schemas.provenance import ModelInfo
from phi_core.sweeps.runner import SweepRunner
from phi_store.artifacts import ArtifactStore, parse_prepared_key


class PreparedDataStore:
    """A blob store for prepared data in `artifacts`. Each access first reports its key."""

    def __init__(self, artifacts: ArtifactStore, on_access: Callable[[str], None]) -> None:
        self._artifacts, self._on_access = artifacts, on_access

    def get(self, name: str) -> bytes | None:
        self._on_access(parse_prepared_key(name))
        return self._artifacts.get(name)

    def __setitem__(self, name: str, content: bytes) -> None:
        self._on_access(parse_prepared_key(name))
        self._artifacts[name] = content

    def __contains__(self, name: str) -> bool:
        self._on_access(parse_prepared_key(name))
        return name in self._artifacts


class Runtime:
    """The artifact store, the loaded model, and the runner of the latest sweep.

    Args:
        device: `cpu`, `cuda:N` or `spread`. None selects CUDA if it is available.
        on_prepared_access: Called with the key of prepared data before any access to its files.
    """

    def __init__(
        self, settings: Settings, device: str | None, on_prepared_access: Callable[[str], None]
    ) -> None:
        self.settings = settings
        self.artifacts = ArtifactStore(settings.artifact_url)
        self.model_loader = ModelLoader(device, settings.model_dirs)
        self.prepared_store = PreparedDataStore(self.artifacts, on_prepared_access)
        self._sweep_runner: SweepRunner | None = None
        self._sweep_job_id: str | None = None

    def get_sweep_runner(self, job_id: str, build_runner: Callable[[], SweepRunner]) -> SweepRunner:
        """Return the cached runner of sweep `job_id`, calling `build_runner` on a cache miss.

        Reuse lets a task advance the previous task's hidden states instead of recomputing them.
        """
        if self._sweep_runner is None or self._sweep_job_id != job_id:
            self.release_sweep_runner()  # Two activation caches may not fit in memory.
            self._sweep_runner, self._sweep_job_id = build_runner(), job_id
        return self._sweep_runner

    def release_sweep_runner(self) -> None:
        """Drop the cached sweep runner, with its activation cache and its model reference."""
        self._sweep_runner = None

    def free_memory(self) -> None:
        """Release everything but the model, after an allocation has failed."""
        self.release_sweep_runner()
        gc.collect()
        torch.cuda.empty_cache()

    def load_instrument(self, directory: str) -> Instrument:
        """Load the instrument in the artifact store's `directory`, with its base model.

        Raises `InputError` if one of its files is missing or corrupt.
        """

        def read_file(name: str) -> bytes:
            content = self.artifacts.get(f"{directory}/{name}")
            if content is None:
                raise InputError(
                    f"The sweep's instrument is no longer stored: {directory}/{name} is missing."
                )
            return content

        def load_model(model_info: ModelInfo) -> LoadedModel:
            if self._sweep_runner and self._sweep_runner.model.info != model_info:
                self.release_sweep_runner()  # It would keep the previous model in memory.
            return self.model_loader.load_pinned(model_info)

        return Instrument.from_files(read_file, load_model)
