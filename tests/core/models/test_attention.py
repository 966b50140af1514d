from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional as F

from phi_core.models import attention
from phi_core.models.pretrained import Pretrained
from tests.support import tiny


@pytest.mark.parametrize(
    "length", [1, attention.QUERY_CHUNK_SIZE, 2 * attention.QUERY_CHUNK_SIZE + 5]
)
@pytest.mark.parametrize(("key_head_count", "scale"), [(6, None), (2, 0.3), (1, None)])
def test_causal_attention_matches_pytorch_values_and_gradients(length, key_head_count, scale):
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, length, head_count, width, requires_grad=True).transpose(1, 2)
        for head_count, width in ((6, 8), (key_head_count, 8), (key_head_count, 4))
    ]
    actual = attention.compute_causal_attention(*inputs, scale)
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected))
    )


@pytest.mark.parametrize(("window", "expected_call_count"), [(None, 3), (8, 0)])
def test_attention_is_intercepted_only_without_an_explicit_mask(
    window, expected_call_count, monkeypatch
):
    model = tiny.make_model("mistral", sliding_window=window, num_key_value_heads=1)
    ids = torch.randint(tiny.VOCAB_SIZE, (2, attention.QUERY_CHUNK_SIZE + 9))
    spy = Mock(wraps=attention.compute_causal_attention)
    monkeypatch.setattr(attention, "compute_causal_attention", spy)
    actual = Pretrained(model)(ids)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(actual, model(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
    assert spy.call_count == expected_call_count
