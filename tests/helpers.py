"""Parameter factories, assertions, and the step-by-step comparison of an optimizer with its oracle."""

import io

import pytest
import torch
from torch.nn import Parameter

from tests.oracles import BASIC_CASES, OptimizerCase

FLOAT64_TOLERANCE = 1e-12
FLOAT32_TOLERANCE_PER_STEP = 4 * 2.0**-23

ADAM = OptimizerCase("Adam")
parametrize_classes = pytest.mark.parametrize("case", BASIC_CASES, ids=str)


def make_parameters(*shapes, dtype=torch.float32):
    """Return one normally distributed parameter per shape."""
    return [Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]


def clone_parameters(params):
    return [Parameter(param.detach().clone()) for param in params]


def to_float64(tensor):
    """Return a dense, contiguous float64 copy. A complex tensor gains a last dimension of size 2."""
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.to(torch.float64, copy=True, memory_format=torch.contiguous_format)


def save_and_load(state_dict):
    """Round-trip `state_dict` through `torch.save` and `torch.load(weights_only=True)`."""
    buffer = io.BytesIO()
    torch.save(state_dict, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def get_parameters(optimizer):
    """Return the parameters of all groups, in order."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def run_steps(optimizer, step_count, seed=0):
    """Step on random gradients that depend only on `seed` and the shapes, and return `optimizer`."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(step_count):
        for param in get_parameters(optimizer):
            gradient = torch.randn(param.shape, generator=generator, device="cpu")
            param.grad = torch.empty_like(param).copy_(gradient)
        optimizer.step()
    return optimizer


def assert_bitwise_equal(actual, expected):
    """Compare tensors, or nested containers of tensors, with zero tolerance. NaN equals NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_close_in_float64(actual, expected):
    """Compare float64 results that may differ only by rounding errors."""
    torch.testing.assert_close(actual, expected, rtol=FLOAT64_TOLERANCE, atol=FLOAT64_TOLERANCE)


class OracleComparison:
    """Runs a talweg optimizer and the float64 reference optimizer of `case` on the same gradients.

    `options` are passed to the talweg optimizer only.
    """

    def __init__(self, case, params, **options):
        self.params = list(params)
        self.reference_params = [Parameter(to_float64(param)) for param in params]
        self.optimizer = case.create_optimizer(list(params), **options)
        self.reference = case.create_reference(list(self.reference_params))
        self.step_count = 0

    def step_and_compare(self, step_count=1, make_gradient=torch.randn_like):
        """Step both optimizers `step_count` times, compare the parameters after each step, and return self.

        `make_gradient(param)` supplies the gradients. If it is None, the existing `.grad` values are used.
        """
        for _ in range(step_count):
            for param, reference_param in zip(self.params, self.reference_params):
                if make_gradient is not None:
                    param.grad = make_gradient(param)
                reference_param.grad = None if param.grad is None else to_float64(param.grad)
            self.optimizer.step()
            self._step_reference()
            self.step_count += 1
            self.assert_close()
        return self

    def assert_close(self):
        for param, reference_param in zip(self.params, self.reference_params):
            tolerance = self._get_tolerance(param.dtype.to_real())
            torch.testing.assert_close(
                to_float64(param), reference_param.detach(), rtol=tolerance, atol=tolerance, equal_nan=True
            )

    def _step_reference(self):
        # torch's NAdam allocates `mu_product` in the default dtype.
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            self.reference.step()
        finally:
            torch.set_default_dtype(default_dtype)

    def _get_tolerance(self, dtype):
        """Return the relative and absolute tolerance. Below float64, rounding errors accumulate per step."""
        if dtype == torch.float64:
            return FLOAT64_TOLERANCE
        if dtype == torch.float32:
            return self.step_count * FLOAT32_TOLERANCE_PER_STEP
        return self.step_count * 2 * torch.finfo(dtype).eps
