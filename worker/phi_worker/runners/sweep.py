"""Run the tasks of a sweep: first its data preparation, then its layers in groups."""

from phi_core.data.corpus.builtin import build_builtin_corpus
from phi_core.data.corpus.stored import Corpus
from phi_core.schemas.provenance import Preparation
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from phi_store.artifacts import get_corpus_path
from phi_store.queue.leases import Lease
from phi_worker.messages import TaskResults
from phi_worker.monitors import GroupContext
from phi_worker.runtime import Runtime
from phi_worker.task_files import get_attempt_directory


def _build_sweep_runner(runtime: Runtime, lease: Lease, spec: SweepSpec) -> SweepRunner:
    preparation = Preparation.model_validate(lease.prepared) if lease.prepared else None
    if preparation:
        model = runtime.model_loader.load_pinned(preparation.provenance.model)
    else:
        model = runtime.model_loader.load(spec.model, spec.revision, spec.precision)
    if spec.corpus:
        corpus = Corpus(runtime.artifacts.open(get_corpus_path(spec.corpus)))
    else:
        corpus = build_builtin_corpus()
    return SweepRunner(
        spec,
        model,
        corpus,
        runtime.prepared_store,
        runtime.settings.cache_bytes,
        preparation,
        max_group_size=runtime.settings.max_group_size,
    )


def _train_group(
    runtime: Runtime, sweep_runner: SweepRunner, first_lease: Lease, context: GroupContext
) -> TaskResults:
    """Lease and train the candidate layers that fit the device, and store their instruments."""
    layer_indices = sweep_runner.select_group(first_lease.candidate_layers)
    group_leases = context.lease_group(first_lease, layer_indices)
    leases_by_layer = dict(zip(layer_indices, group_leases, strict=True))
    monitors = {index: context.create_monitor(lease) for index, lease in leases_by_layer.items()}
    trained_layers = sweep_runner.train_group(monitors)
    results = {}
    for layer_index, lease in leases_by_layer.items():
        layer_result, instrument = trained_layers[layer_index]
        for file_name, content in instrument.serialize_files().items():
            runtime.artifacts[f"{get_attempt_directory(lease)}/{file_name}"] = content
        results[lease.task_id] = layer_result.model_dump(mode="json")
    return results


def run_task(
    runtime: Runtime, lease: Lease, payload: SweepSpec, context: GroupContext
) -> TaskResults:
    """Train the leased layer with its group, or prepare the sweep if the lease has no layer."""
    sweep_runner = runtime.get_sweep_runner(
        lease.job_id, lambda: _build_sweep_runner(runtime, lease, payload)
    )
    if lease.layer is not None:
        return _train_group(runtime, sweep_runner, lease, context)
    preparation = sweep_runner.prepare(context.create_monitor(lease))
    return {lease.task_id: preparation.model_dump(mode="json")}
