"""Capture the forward and backward pass of a loss as CUDA graphs, one for each input shape."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch

from phi_core.training.host_access import HostAccessDetector
from phi_core.training.phase import Loss, StepInputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CapturedBackward:
    """A graph that adds the gradient of one micro-batch to the parameters' existing `grad`."""

    graph: torch.cuda.CUDAGraph
    static_inputs: StepInputs

    def replay(self, inputs: StepInputs) -> None:
        for name, tensor in inputs.items():
            self.static_inputs[name].copy_(tensor)
        self.graph.replay()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for each device, since cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_get_capture_stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


def _capture(work: Callable[[], object], pool: tuple[int, int] | None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)  # type: ignore[arg-type]
    try:
        work()
    finally:
        graph.capture_end()
    return graph


def _run_backward(loss: Loss, inputs: StepInputs) -> None:
    torch.autograd.backward(loss.compute(inputs))


def _warm_up(loss: Loss, inputs: StepInputs, device: torch.device) -> set[str]:
    """Run `loss` eagerly, and return the names of its operators that access the host."""
    _run_backward(loss, inputs)  # Initialises libraries, and records the blocks' arguments.
    detector = HostAccessDetector(device)
    with detector:
        loss.compute(inputs)
    return detector.operator_names


def capture_backward_passes(
    loss: Loss,
    example_inputs: Mapping[Hashable, StepInputs],
    device: torch.device,
    check_cancelled: Callable[[], None],
) -> dict[Hashable, CapturedBackward]:
    """Capture `loss` for each signature in `example_inputs`. The gradients are left undefined.

    Every parameter must already have its `grad` tensor, and must keep it. The graphs share one
    memory pool. If the loss cannot be captured, as when a model synchronises with the host, this
    logs the cause and returns no graphs.
    """
    # The largest comes first, so that the others reuse its memory blocks.
    signatures = sorted(example_inputs, key=lambda key: -example_inputs[key]["ids"].numel())
    captured: dict[Hashable, CapturedBackward] = {}
    with _use_capture_stream(device):
        torch.cuda.empty_cache()  # Cached blocks belong to the stream that allocated them.
        for signature in signatures:
            check_cancelled()
            if operator_names := _warm_up(loss, example_inputs[signature], device):
                log.warning("The step runs eagerly, since it calls %s", sorted(operator_names))
                return {}
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        try:
            for signature in signatures:
                inputs = {
                    name: tensor.clone() for name, tensor in example_inputs[signature].items()
                }
                graph = _capture(partial(_run_backward, loss, inputs), pool)
                captured[signature] = CapturedBackward(graph, inputs)
        except RuntimeError as error:
            # A failed capture leaves the default generator in capture mode until one succeeds.
            _capture(lambda: torch.zeros(1, device=device), None)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning("The step cannot be captured as a CUDA graph; it runs eagerly: %r", error)
            return {}
    return captured
