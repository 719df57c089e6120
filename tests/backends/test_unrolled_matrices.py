"""The llvm kernels for stacks of small matrices, against NumPy formulas."""

import numpy as np
import pytest

import talweg
from tests.staged_rules import STAGED_RULES, run_reference


@pytest.mark.parametrize("name", ["factored", "row_normalized"])
@pytest.mark.parametrize("shape", [(67, 3, 3), (5, 13, 1, 3), (4101, 4, 2)], ids=str)
def test_stack_of_small_matrices_matches_reference(name, shape):
    weight, *gradients = np.random.default_rng(0).normal(size=(4, *shape))
    expected = run_reference(name, weight.copy(), gradients)
    optimizer = talweg.ArrayOptimizer([weight], STAGED_RULES[name], backend="llvm")
    for gradient in gradients:
        optimizer.step([gradient])
    np.testing.assert_allclose(weight, expected, rtol=1e-12, atol=1e-12)
