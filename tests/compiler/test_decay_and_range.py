"""Cautious weight decay, and clipping beyond the range of float32."""

import numpy as np
import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import talweg
from talweg import optim


def test_cautious_weight_decay_applies_where_update_and_weight_agree_in_sign(backend):
    param = Parameter(torch.tensor([2.0, 2, -2, -2]))
    param.grad = torch.tensor([1.0, -1, 1, -1])
    optim.AdamW([param], lr=0.1, weight_decay=0.5, cautious_weight_decay=True, backend=backend).step()
    assert_close(param.detach(), torch.tensor([2 - 0.1 - 0.1, 2 + 0.1, -2 - 0.1, -2 + 0.1 + 0.1]))


def test_cautious_weight_decay_needs_decoupled_decay():
    with pytest.raises(ValueError, match="cautious_weight_decay=True needs decoupled weight decay"):
        talweg.ArrayOptimizer(np.ones(2), "adam", weight_decay=0.1, cautious_weight_decay=True)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_float64_gradient_beyond_float32_range_is_clipped_or_skipped(options):
    weights = np.ones(2, np.float32)
    talweg.ArrayOptimizer(weights, "sgd", lr=1.0, **options).step(np.array([3e50, 4e50]))
    assert weights == pytest.approx([0.4, 0.2] if "max_grad_norm" in options else [1, 1])
