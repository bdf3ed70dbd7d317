"""Which key a save takes for the weights for inference."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import small_model


def meter(*shape):
    module = nn.Module()
    module.register_buffer("total", torch.zeros(shape))
    return module


@pytest.mark.parametrize(
    ("further", "key"),
    [
        ({"loss_ema": meter()}, "net"),
        ({"loss_ema": 0.5, "ema_rate": torch.ones(2)}, "net"),
        ({"loss_ema": meter(), "net_ema": small_model()}, "net_ema"),
        ({"model": small_model(), "ema_per_class": meter(5)}, "model"),
    ],
)
def test_only_a_copy_of_a_model_counts_as_its_average(path, further, key):
    tc.save(path, further | {"net": small_model()})
    assert tc.inspect(path).inference == key
