"""One sweep: prepare once, then train groups of layers and compute their verdicts."""

import logging
import platform
import random
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib.metadata import version

from phi_core.data.batches import Batch, Batcher
from phi_core.data.corpus.stored import Corpus
from phi_core.data.micro_batches import BatchSplitter
from phi_core.data.windows import draw_windows, take_window_prefix
from phi_core.errors import InputError
from phi_core.evaluation.evaluation_set import EvaluationSet
from phi_core.instruments.instrument import Instrument
from phi_core.models.devices import describe_device
from phi_core.models.kernels import select_kernels
from phi_core.models.loading import LoadedModel
from phi_core.progress import Monitor, ProgressCallback, ignore_progress, scale_progress
from phi_core.schemas.provenance import Preparation, Provenance
from phi_core.schemas.sweep_results import LayerResult
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.budgets import (
    BUDGETS,
    get_target_token_count,
    make_plan,
    resolve_layer_indices,
)
from phi_core.sweeps.group_run import GroupRun
from phi_core.sweeps.outputs import OutputBuilder
from phi_core.sweeps.planner import Planner, measure_free_bytes
from phi_core.sweeps.prepared_data import BlobStore, PreparedData, compute_content_key
from phi_core.sweeps.profiles import profile_layer, profile_model
from phi_core.training.activation_cache import ActivationCache
from phi_core.training.context import GroupContext
from phi_core.training.recipes import RECIPES, Recipe
from phi_core.training.statistics import (
    RunningCovariance,
    Statistics,
    apply_diagonal_shrinkage,
    compute_shrinkage_weight,
)

log = logging.getLogger(__name__)

LIBRARIES = ("phisweep", "torch", "transformers", "tokenizers")
STATISTICS_END = 0.7
"""The progress of `prepare` once the statistics are stored."""
CUDA_INFERENCE_TOKENS = 16_384
"""The batch size of evaluation on CUDA, where a small batch would wait on kernel launches."""


class SweepRunner:
    """Runs the stages of one sweep on a loaded model.

    Args:
        blob_store: Stores the prepared windows and statistics. By default they stay in memory.
        cache_bytes: The limit on cached hidden states. By default the memory plan chooses.
        prepared: The result of `prepare` in another process, to continue that sweep.
        recipe: Replaces the recipe that `spec` names.
        max_group_size: The most layers that train together. By default the memory plan chooses.

    Raises:
        InputError: If a layer is out of range, the corpus is too small, or the model's weights
            are not those of `prepared`.
    """

    def __init__(
        self,
        spec: SweepSpec,
        model: LoadedModel,
        corpus: Corpus,
        blob_store: BlobStore | None = None,
        cache_bytes: int | None = None,
        prepared: Preparation | None = None,
        recipe: Recipe | None = None,
        max_group_size: int | None = None,
    ) -> None:
        self._start_time = time.monotonic()
        if prepared and not model.has_fingerprint(prepared.provenance.model.fingerprint):
            raise InputError(
                f"The weights of {model.info.name} have changed since the sweep began."
            )
        self.spec, self.model, self.corpus, self._prepared = spec, model, corpus, prepared
        self.recipe = recipe or RECIPES[spec.recipe]
        self.layer_indices = resolve_layer_indices(spec, model.info.blocks)
        self._cache_bytes = cache_bytes
        self._max_group_size = max_group_size if model.hooked_model.supports_groups else 1
        self.training_cache = ActivationCache(model.hooked_model, max_bytes=0)
        self.evaluation_cache = ActivationCache(model.hooked_model, max_bytes=0)

        context = min(spec.context, model.context_limit or spec.context)
        key = prepared.key if prepared else self._compute_key(context)
        self.data = PreparedData({} if blob_store is None else blob_store, key)
        self.windows, self._heldout_windows = self.data.load_windows(
            lambda: draw_windows(corpus, model.tokenizer, *self._get_sample_sizes(context))
        )
        token_count = sum(map(len, self.windows))
        self.plan = make_plan(
            spec, model.info.width, context, token_count, len(self._heldout_windows)
        )

    def _get_sample_sizes(self, context: int) -> tuple[int, int, int]:
        """The window length, the number of training tokens and the number of held-out windows."""
        token_count = get_target_token_count(self.spec.budget, self.model.info.width)
        return context, token_count, BUDGETS[self.spec.budget].max_heldout_windows

    def _compute_key(self, context: int) -> str:
        """A hash of everything that determines the windows and the statistics."""
        info, device = self.model.info, self.model.hooked_model.device
        identity = info.revision, info.fingerprint, info.precision, self.corpus.info.id, device.type
        budget = BUDGETS[self.spec.budget]
        return compute_content_key(*identity, budget, *self._get_sample_sizes(context))

    @cached_property
    def batcher(self) -> Batcher:
        start_token_id, device = self.model.tokenizer.start_token_id, self.model.hooked_model.device
        return Batcher(self.plan.batch_tokens, self.plan.context, start_token_id, device)

    def _make_inference_batcher(self) -> Batcher:
        if self.model.hooked_model.device.type != "cuda":
            return self.batcher
        context, start, device = self.plan.context, self.batcher.start_token_id, self.batcher.device
        return Batcher(CUDA_INFERENCE_TOKENS, context, start, device, length_step=context)

    @cached_property
    def evaluation_set(self) -> EvaluationSet:
        return EvaluationSet(
            self._heldout_windows,
            self.plan,
            self.model.tokenizer,
            self._make_inference_batcher(),
            self.evaluation_cache,
            BatchSplitter("evaluation", release_memory=self._release_caches),
        )

    @cached_property
    def _statistics_batches(self) -> list[Batch]:
        return self.batcher(take_window_prefix(self.windows, self.plan.statistics_tokens))

    @cached_property
    def batches(self) -> list[Batch]:
        windows = self.recipe.augment_windows(self.windows)
        return self.batcher(random.Random(0).sample(windows, len(windows)))

    @cached_property
    def planner(self) -> Planner:
        model, context = self.model.hooked_model, self.plan.context
        return Planner(
            model=profile_model(model.model, context, model.device),
            layer=profile_layer(self.recipe, model.width, model.width, context),
            recipe=self.recipe,
            plan=self.plan,
            device_type=model.device.type,
            training_tokens=sum(batch.ids.numel() for batch in self.batches),
            evaluation_tokens=self.evaluation_set.count_tokens(),
            max_group_size=self._max_group_size,
            cache_bytes=self._cache_bytes,
        )

    def _release_caches(self) -> bool:
        """Empty and disable the caches for the current group. Return whether they held anything."""
        caches = self.training_cache, self.evaluation_cache
        had_contents = any(cache.used_bytes for cache in caches)
        for cache in caches:
            cache.resize(0)
        return had_contents

    def _measure_free_bytes(self) -> int:
        cached_bytes = self.training_cache.used_bytes + self.evaluation_cache.used_bytes
        return measure_free_bytes(self.model.hooked_model.device) + cached_bytes

    def prepare(self, monitor: Monitor | None = None) -> Preparation:
        """Compute the statistics of all depths in one pass, and the unmodified model's loss."""
        if self._prepared is not None:
            return self._prepared
        with select_kernels(self.model.hooked_model):
            if self.recipe.needs_statistics:
                report = scale_progress((monitor or Monitor()).report_progress, 0, STATISTICS_END)
                model, batches = self.model.hooked_model, self._statistics_batches
                self.data.store_statistics(model, batches, self.layer_indices, report)
            self._plan_memory(self.layer_indices[:1])
            baseline_loss = self.evaluation_set.baseline_loss
        library_versions = {name: version(name) for name in LIBRARIES}
        provenance = Provenance(
            model=self.model.info,
            corpus_hash=self.corpus.info.id,
            corpus_label=self.corpus.info.label,
            builtin_corpus=self.corpus.info.is_builtin,
            plan=self.plan,
            device=describe_device(self.model.hooked_model.device),
            versions={"python": platform.python_version()} | library_versions,
            prepare_seconds=time.monotonic() - self._start_time,
        )
        self._prepared = Preparation(
            key=self.data.key, baseline_loss=baseline_loss, provenance=provenance
        )
        return self._prepared

    def select_group(self, candidates: Sequence[int]) -> list[int]:
        """The longest non-empty prefix of the ascending layer indices that can train together."""
        return self.planner.select_group(candidates, self._measure_free_bytes())

    def _plan_memory(self, layer_indices: Sequence[int]) -> BatchSplitter:
        """Size the caches for a group, and return the splitter of its training batches."""
        group_plan = self.planner.plan_group(layer_indices, self._measure_free_bytes())
        log.debug("Memory plan: %s", group_plan)
        self.training_cache.resize(group_plan.training_cache_bytes)
        self.evaluation_cache.resize(group_plan.evaluation_cache_bytes)
        splitter = BatchSplitter("training", release_memory=self._release_caches)
        if group_plan.micro_batch_tokens < self.plan.batch_tokens:
            splitter.max_tokens = group_plan.micro_batch_tokens
        return splitter

    def _compute_training_covariances(
        self, layer_indices: Sequence[int], splitter: BatchSplitter, report: ProgressCallback
    ) -> dict[int, RunningCovariance]:
        model = self.model.hooked_model
        covariances = {
            index: RunningCovariance(model.width, model.device) for index in layer_indices
        }
        for batch in self.batches:
            report(0)
            for rows in splitter.split_rows(*batch.ids.shape):
                states = self.training_cache.get_hidden_states(batch, rows, layer_indices)
                token_states = states[:, :, 1:][:, batch.mask[rows].bool()]
                for index, layer_states in zip(layer_indices, token_states, strict=True):
                    covariances[index].add(layer_states.float())
        return covariances

    def build_group_run(
        self, monitors: Mapping[int, Monitor], report: ProgressCallback = ignore_progress
    ) -> GroupRun:
        """Plan the memory of the layers whose indices are the keys of `monitors`."""
        layer_indices, model = sorted(monitors), self.model.hooked_model
        splitter = self._plan_memory(layer_indices)
        shrinkage_weight = compute_shrinkage_weight(self.plan.statistics_tokens, model.width)
        covariances: dict[int, RunningCovariance] = {}
        if shrinkage_weight and self.recipe.needs_statistics:
            covariances = splitter.run_with_retry(
                partial(self._compute_training_covariances, layer_indices, splitter, report)
            )

        def get_statistics(layer_index: int) -> Statistics:
            statistics = self.data.load_statistics(model, self._statistics_batches, layer_index)
            if not covariances:
                return statistics
            return apply_diagonal_shrinkage(statistics, covariances[layer_index], shrinkage_weight)

        uses_one_gpu = model.device.type == "cuda" and not model.spans_devices
        context = GroupContext(
            self.training_cache,
            layer_indices,
            self.spec.kl_weight,
            self.plan,
            get_statistics,
            static_batches=self.batches if uses_one_gpu else (),
        )
        return GroupRun(
            context,
            self.recipe,
            self.batches,
            splitter,
            self.evaluation_set,
            self.spec.limits,
            dict(monitors),
        )

    def train_group(
        self, monitors: Mapping[int, Monitor]
    ) -> dict[int, tuple[LayerResult, Instrument]]:
        """Train every seed of the layers whose indices are the keys of `monitors`.

        Each monitor stores its own layer's checkpoints, and receives the group's progress.

        Returns:
            For each layer index, its result and the instrument of the reported seed.

        Raises:
            torch.OutOfMemoryError: If the group does not fit even one window at a time.
        """
        provenance, start_time = self.prepare().provenance, time.monotonic()

        def report(fraction: float) -> None:
            for monitor in monitors.values():
                monitor.report_progress(fraction)

        seed_count, trained_by_seed = self.spec.seeds, {}
        with select_kernels(self.model.hooked_model):
            run = self.build_group_run(monitors, report)
            for offset in range(seed_count):
                seed_report = scale_progress(report, offset / seed_count, (offset + 1) / seed_count)
                seed = self.spec.seed + offset
                trained_by_seed[seed] = run.train_seed(seed, seed_report)
        seconds = (time.monotonic() - start_time) / len(monitors)
        builder = OutputBuilder(self.spec, self.model, provenance, self.recipe.config)
        return {
            index: builder.build_outputs(
                index, {seed: trained[index] for seed, trained in trained_by_seed.items()}, seconds
            )
            for index in sorted(monitors)
        }

    def train(
        self, layer_index: int, monitor: Monitor | None = None
    ) -> tuple[LayerResult, Instrument]:
        """`train_group` for a group of one."""
        return self.train_group({layer_index: monitor or Monitor()})[layer_index]
