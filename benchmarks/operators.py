"""Count the operators that one end-to-end step dispatches for all 30 depths of a narrow model.

Views are left out, since they launch no kernel. The counts do not depend on the width.
"""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import print_result
from benchmarks.synthetic import build_corpus, build_random_model
from phi_core.models.devices import choose_device
from phi_core.progress import Monitor
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.step import StepRunner


class OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def list_step_operators(runner: SweepRunner, layer_indices: list[int]) -> list[str]:
    """The operators of the second eager step, with the optimiser's."""
    run = runner.build_group_run({index: Monitor() for index in layer_indices})
    stack, phases = runner.recipe.build_group(run.context, seed=0)
    step_runner = StepRunner(
        stack, replace(phases[-1], static_batches=()), 0, run.splitter, lambda: None
    )
    step_runner.run_step(0, run.batches[-1], seed=0)
    with OperatorCounter() as counter:
        step_runner.run_step(1, run.batches[-1], seed=1)
    return counter.names


def main() -> None:
    model, corpus = build_random_model("narrow-30", choose_device(None)), build_corpus(200_000)
    spec, all_layers = SweepSpec(model=model.info.name, budget="quick"), list(range(30))
    cached, uncached = (SweepRunner(spec, model, corpus, cache_bytes=size) for size in (2**30, 0))
    single_counts = [len(list_step_operators(cached, [index])) for index in (0, 14, 15, 29)]
    print_result(
        separate_depths=30 * sum(single_counts) // len(single_counts),
        one_group=len(list_step_operators(cached, all_layers)),
        one_group_without_cache=len(list_step_operators(uncached, all_layers)),
    )


if __name__ == "__main__":
    main()
