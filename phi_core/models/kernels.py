"""Choose between the libraries that PyTorch has for attention and for fp32 matrix products."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from phi_core.models.hooked_model import HookedModel

log = logging.getLogger(__name__)

ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN is excluded: it builds a plan for each shape, and a group has one for every block."""
MIN_ONEDNN_WIDTH = 256
"""In a narrower model, intercepting every operator costs more than the faster products save."""
MIN_ONEDNN_SPEEDUP = 1.5
"""Far from both known cases (about 0.7 and 4), so that timing noise does not change the choice."""


def _multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


def _is_supported_product(left: Tensor, right: Tensor) -> bool:
    """A single non-empty fp32 product on the CPU, possibly as a batch of one."""
    is_single = left.ndim == 2 or len(left) == 1
    is_empty = not (left.numel() and right.numel())
    return left.is_cpu and left.dtype == right.dtype == torch.float32 and is_single and not is_empty


class OneDnnProducts(TorchDispatchMode):
    """Sends fp32 matrix products to oneDNN in place of MKL, in the backward pass too."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        products = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default
        if kwargs or func not in products or not _is_supported_product(*args[-2:]):
            return func(*args, **kwargs or {})
        *bias, left, right = args
        product = _multiply_with_onednn(left.flatten(0, -2), right.flatten(0, -2))
        product = product.view(*left.shape[:-1], -1)
        return product.add_(*bias) if bias else product


@cache
def is_onednn_faster() -> bool:
    """Time both libraries on the two layouts of a linear map's forward and backward pass."""
    if not torch.backends.mkldnn.is_available():
        return False
    matrix = torch.rand(512, 512, generator=torch.Generator().manual_seed(0))

    def measure_cpu_seconds(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
        start_time = time.thread_time()
        multiply(matrix, matrix)
        multiply(matrix, matrix.T)
        return time.thread_time() - start_time

    mkl_seconds, onednn_seconds = (
        min(measure_cpu_seconds(multiply) for _ in range(5))
        for multiply in (torch.mm, _multiply_with_onednn)
    )
    is_faster = mkl_seconds > MIN_ONEDNN_SPEEDUP * onednn_seconds
    if is_faster:
        log.info("Using oneDNN for fp32 products: %.1f times as fast", mkl_seconds / onednn_seconds)
    return is_faster


@contextmanager
def select_kernels(model: HookedModel) -> Iterator[None]:
    """Use the fastest libraries for `model` in this context."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(ATTENTION_BACKENDS))
        is_cpu_fp32 = model.device.type == "cpu" and model.dtype == torch.float32
        if is_cpu_fp32 and model.width >= MIN_ONEDNN_WIDTH and is_onednn_faster():
            stack.enter_context(OneDnnProducts())  # type: ignore[no-untyped-call]
        yield
