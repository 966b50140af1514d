import pytest
import torch

from phi_core.models import kernels
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from tests.support import tiny


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch lacks oneDNN")
def test_onednn_products_give_the_same_layer_metrics(model, corpus, monkeypatch):
    spec = SweepSpec(model="tiny", **tiny.SWEEP)
    expected = SweepRunner(spec, model, corpus).train(1)[0]
    multiply, calls = kernels._multiply_with_onednn, []
    monkeypatch.setattr(kernels, "MIN_ONEDNN_WIDTH", 0)
    monkeypatch.setattr(kernels, "is_onednn_faster", lambda: True)
    monkeypatch.setattr(
        kernels, "_multiply_with_onednn", lambda *args: calls.append(1) or multiply(*args)
    )
    actual = SweepRunner(spec, model, corpus).train(1)[0]
    assert len(calls) > 1000
    for name in ("objective", "mean_kl", "output_kl"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=2e-3)
