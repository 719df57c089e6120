"""Storage formats: 16-bit parameters with stochastic rounding, compressed state, and master weights."""

import math

import pytest
import torch
from torch.nn import Parameter

import talweg
from talweg import optim
from tests.helpers import (
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    get_parameters,
    make_parameters,
    parametrize_classes,
    run_steps,
)

parametrize_16_bit_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
parametrize_compressed_state = pytest.mark.parametrize("state_dtype", [torch.bfloat16, "8bit"], ids=str)


def step_with_constant_gradient(optimizer, gradient_value, step_count):
    for param in get_parameters(optimizer):
        param.grad = torch.full_like(param, gradient_value)
    for _ in range(step_count):
        optimizer.step()


def assert_rows_uncorrelated(samples):
    assert (samples.corrcoef() - torch.eye(len(samples))).abs().max() < 0.03


@parametrize_16_bit_dtypes
@parametrize_classes
def test_16_bit_parameters_match_reference(case, dtype, backend):
    comparison = OracleComparison(case, make_parameters((70,), dtype=dtype), backend=backend)
    comparison.step_and_compare(3)
    assert comparison.optimizer.plan().backends == {backend}


@parametrize_16_bit_dtypes
def test_stochastic_rounding_is_unbiased_and_independent_between_elements(dtype):
    """An update of 0.1 ulp moves an element by 1 ulp with probability 0.1, so the total is binomial."""
    step_count = 200
    probability = 0.1
    ulp = torch.finfo(dtype).eps  # For values in [1, 2)
    params = [Parameter(torch.full((20_000,), 1.75, dtype=dtype)) for _ in range(2)]
    step_with_constant_gradient(optim.SGD(params, lr=probability * ulp), 1.0, step_count)

    ulps_moved = torch.stack([(1.75 - param.detach().double()) / ulp for param in params])
    assert ulps_moved.mean().item() == pytest.approx(step_count * probability, rel=0.01)
    assert ulps_moved.var().item() == pytest.approx(step_count * probability * (1 - probability), rel=0.05)

    # Compare each element with the same index of the other parameter, and with its two predecessors.
    first, second = ulps_moved
    assert_rows_uncorrelated(torch.stack([first[2:], second[2:], first[1:-1], first[:-2]]))


def test_stochastic_rounding_is_independent_between_buffers():
    @talweg.rule
    def store_midpoint(x, g, a: talweg.Moment, b: talweg.Moment, c: talweg.Moment):
        midpoint = g + 2.0**-8  # For g = 1, this is halfway between two bfloat16 values.
        return midpoint, midpoint, midpoint, midpoint

    (param,) = make_parameters((40_000,), dtype=torch.bfloat16)
    optimizer = optim.from_rule(store_midpoint)([param])
    step_with_constant_gradient(optimizer, 1.0, step_count=1)
    state = optimizer.state[param]
    is_rounded_up = (torch.stack([param.data, state["a"], state["b"], state["c"]]) > 1).double()
    assert (is_rounded_up.mean(dim=1) - 0.5).abs().max() < 0.01
    assert_rows_uncorrelated(is_rounded_up)


@parametrize_16_bit_dtypes
def test_zero_update_preserves_every_16_bit_value(dtype, backend):
    all_values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    param = Parameter(all_values.clone())
    step_with_constant_gradient(optim.SGD([param], backend=backend), 0.0, step_count=1)
    assert_bitwise_equal(param.data, all_values)


def test_stochastic_rounding_of_float16_subnormals_is_unbiased():
    param = Parameter(torch.zeros(20_000, dtype=torch.float16))
    step_with_constant_gradient(optim.SGD([param], lr=1e-8), -1.0, step_count=20)
    assert param.double().mean().item() == pytest.approx(2e-7, rel=0.02)


def test_stochastic_rounding_does_not_advance_global_generator():
    params = make_parameters((9,), dtype=torch.bfloat16)
    generator_state = torch.get_rng_state()
    step_with_constant_gradient(optim.Adam(params), 1.0, step_count=2)
    assert_bitwise_equal(torch.get_rng_state(), generator_state)


@pytest.mark.cpu
@pytest.mark.parametrize("state_dtype", [None, "8bit"])
@parametrize_16_bit_dtypes
def test_eager_and_llvm_backends_round_identically(dtype, state_dtype):
    llvm_params = [Parameter(torch.randn(9, 20, dtype=dtype).T)]
    eager_params = clone_parameters(llvm_params)
    run_steps(optim.Adamax(llvm_params, lr=0.01, state_dtype=state_dtype, backend="llvm"), 5)
    run_steps(optim.Adamax(eager_params, lr=0.01, state_dtype=state_dtype, backend="eager"), 5)
    assert_bitwise_equal(eager_params, llvm_params)


@pytest.mark.parametrize(
    ("class_name", "dtype", "options", "state_keys", "expected_dtype"),
    [
        ("Adam", torch.bfloat16, {}, ["exp_avg", "exp_avg_sq"], torch.bfloat16),
        ("Adam", torch.float16, {}, ["exp_avg", "exp_avg_sq"], torch.float32),
        ("SGD", torch.bfloat16, {}, [], None),
        ("Rprop", torch.bfloat16, {"state_dtype": "8bit"}, ["prev", "step_size"], torch.float32),
        ("RMSprop", torch.bfloat16, {"centered": True}, ["square_avg", "grad_avg"], torch.float32),
        ("SGD", torch.bfloat16, {"ema_decay": 0.9}, ["ema"], torch.float32),
    ],
)
def test_state_dtype_depends_on_rule_and_parameter_dtype(
    class_name, dtype, options, state_keys, expected_dtype
):
    (param,) = make_parameters((4,), dtype=dtype)
    optimizer = run_steps(getattr(optim, class_name)([param], **options), 1)
    actual = {key: value.dtype for key, value in optimizer.state[param].items()}
    assert actual == {"step": torch.float64} | dict.fromkeys(state_keys, expected_dtype)


def test_8_bit_adam_state_takes_just_over_two_bytes_per_element():
    (param,) = make_parameters((6400,), dtype=torch.bfloat16)
    state = run_steps(optim.AdamW([param], state_dtype="8bit"), 1).state[param]
    # Each of two moments has a byte per element and a byte per 64-element block. `step` is a float64.
    assert sum(value.nbytes for value in state.values()) == 2 * (6400 + 100) + 8


@parametrize_compressed_state
def test_compressed_second_moment_decays_by_beta2(state_dtype):
    (param,) = make_parameters((8192,))
    optimizer = optim.Adam([param], state_dtype=state_dtype)
    step_with_constant_gradient(optimizer, 32.0, step_count=1)  # exp_avg_sq = 0.001 * 32**2 = 1.024
    step_with_constant_gradient(optimizer, 0.0, step_count=500)

    float32_optimizer = optim.Adam([param])  # Loading into it decodes the state.
    float32_optimizer.load_state_dict(optimizer.state_dict())
    second_moment = float32_optimizer.state[param]["exp_avg_sq"]
    assert second_moment.mean().item() == pytest.approx(1.024 * 0.999**500, rel=0.02)


# Gradients of 32 quantization blocks with 64 elements each.


def make_nearly_constant_gradient():
    return 1 + 0.01 * torch.randn(2048)


def make_rarely_nonzero_gradient():
    nonzero_probabilities = torch.logspace(-2.5, 0, 64).repeat(32)
    return torch.randn(2048) * (torch.rand(2048) < nonzero_probabilities)


def make_wide_range_gradient():
    return torch.randn(2048) * torch.logspace(-12, 8, 64).repeat(32)


def make_gradient_with_outliers():
    return 1e-4 * torch.randn(2048) * (1 + 1e9 * (torch.rand(2048) < 1e-3))


@pytest.mark.parametrize(
    "make_gradient",
    [
        make_nearly_constant_gradient,
        make_rarely_nonzero_gradient,
        make_wide_range_gradient,
        make_gradient_with_outliers,
    ],
)
@parametrize_classes
def test_largest_update_with_compressed_state_is_bounded_by_float32(case, make_gradient):
    state_dtypes = [None, torch.bfloat16, "8bit"]
    params = make_parameters((2048,), (2048,), (2048,))
    optimizer = case.create_optimizer(
        [{"params": [param], "state_dtype": state_dtype} for param, state_dtype in zip(params, state_dtypes)]
    )
    largest_updates = torch.zeros(len(params))
    for _ in range(200):
        gradient = make_gradient()
        for param in params:
            param.data.zero_()  # After the step, the parameter equals its update.
            param.grad = gradient.clone()
        optimizer.step()
        updates = torch.stack(params).detach()
        largest_updates = largest_updates.maximum(updates.abs().amax(dim=1))
    largest_float32_update = largest_updates[0]
    assert largest_updates.max() <= 2.5 * largest_float32_update


@parametrize_compressed_state
@pytest.mark.parametrize("nonfinite_value", [math.nan, math.inf])
def test_nonfinite_gradient_element_does_not_affect_its_block(nonfinite_value, state_dtype, backend):
    (param,) = make_parameters((70,))
    optimizer = optim.Adam([param], lr=0.05, state_dtype=state_dtype, backend=backend)
    param.grad = torch.ones(70)
    param.grad[3] = nonfinite_value
    optimizer.step()

    previous_value = param.detach().clone()
    step_with_constant_gradient(optimizer, 1.0, step_count=1)
    assert param.isnan().nonzero().flatten().tolist() == [3]
    update = previous_value - param.data
    torch.testing.assert_close(update[4:], torch.full((66,), 0.05), rtol=0.2, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@parametrize_compressed_state
def test_compressed_state_supports_float64_and_complex_parameters(state_dtype, dtype, backend):
    reference_params = make_parameters((9, 11), dtype=dtype)
    params = clone_parameters(reference_params)
    run_steps(optim.Adam(reference_params), 5)
    run_steps(optim.Adam(params, state_dtype=state_dtype, backend=backend), 5)
    torch.testing.assert_close(params, reference_params, rtol=0, atol=1e-3)


@parametrize_classes
def test_master_weights_match_float32_training_bitwise(case, backend):
    (bfloat16_param,) = make_parameters((300,), dtype=torch.bfloat16)
    float32_param = Parameter(bfloat16_param.detach().float())
    optimizer = case.create_optimizer([bfloat16_param], master_weights=True, backend=backend)
    float32_optimizer = case.create_optimizer([float32_param], backend=backend)
    for _ in range(8):
        bfloat16_param.grad = torch.randn_like(bfloat16_param)
        float32_param.grad = bfloat16_param.grad.float()
        optimizer.step()
        float32_optimizer.step()

    # The master weight's bit pattern is that of the parameter plus a signed 16-bit remainder.
    remainder = optimizer.state[bfloat16_param]["weight_remainder"]
    assert remainder.nbytes == 2 * 300
    master_bits = bfloat16_param.data.float().view(torch.int32) + remainder
    assert_bitwise_equal(master_bits, float32_param.data.view(torch.int32))

    round_to_nearest_error = (float32_param.bfloat16() - float32_param).abs()
    assert ((bfloat16_param - float32_param).abs() <= round_to_nearest_error).all()


def test_zeroed_parameter_stays_zero_despite_stale_remainder():
    (param,) = make_parameters((100,), dtype=torch.bfloat16)
    optimizer = run_steps(optim.SGD([param], master_weights=True), 2)
    param.data.zero_()  # Pruning does this.
    step_with_constant_gradient(optimizer, 0.0, step_count=1)
    assert not param.any()


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float16, {"master_weights": True}, "needs bfloat16"),
        (torch.float32, {"state_dtype": "8bit", "differentiable": True}, "no derivative"),
        (torch.bfloat16, {"master_weights": True, "differentiable": True}, "no derivative"),
        (torch.float8_e4m3fn, {}, "has dtype float8_e4m3fn"),
    ],
)
def test_unsupported_dtype_and_option_combination_raises(dtype, options, message):
    param = Parameter(torch.ones(2).to(dtype))
    with pytest.raises(ValueError, match=message):
        run_steps(optim.Adam([param], **options), 1)


@pytest.mark.parametrize(("class_name", "reset_interval"), [("SGD", 1), ("Adam", 5)])
def test_rounding_stays_unbiased_when_the_optimizer_is_recreated(class_name, reset_interval):
    param = Parameter(torch.full((4096,), 1.875, dtype=torch.bfloat16))
    ulp = 2**-7
    for step in range(200):
        if step % reset_interval == 0:
            optimizer = getattr(optim, class_name)([param], lr=ulp / 20)
        param.grad = (0.5 + torch.rand(4096)).bfloat16()
        optimizer.step()
    displacement = (1.875 - param.float()) / ulp
    assert displacement.mean().item() == pytest.approx(10, rel=0.1)
    assert displacement.std().item() < 6  # independent bits give 3.1, and repeated bits more than 15


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, "8bit"], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rounding_does_not_turn_nan_into_zero(dtype, state_dtype, backend):
    """CUDA's NaN has every mantissa bit set, so that adding random bits to it would overflow."""
    int_dtype = torch.int32 if dtype == torch.float32 else torch.int16
    nans = torch.tensor([torch.iinfo(int_dtype).max, -1], dtype=int_dtype).repeat(40).view(dtype)
    (param,) = make_parameters((80,), dtype=dtype)
    optimizer = optim.RMSprop([param], state_dtype=state_dtype, backend=backend)
    param.grad = nans
    optimizer.step()
    optimizer.decode_state()
    assert param.isnan().all()
    assert not optimizer.state[param]["square_avg"].isfinite().any()


@parametrize_16_bit_dtypes
def test_rounding_does_not_turn_signalling_nan_into_zero(dtype, backend):
    @talweg.rule
    def store_state(x, g, source):
        return source, source + g

    (param,) = make_parameters((80,), dtype=dtype)
    optimizer = run_steps(optim.from_rule(store_state)([param], backend=backend), 1)
    optimizer.state[param]["source"].view(torch.int32).fill_(0x7FBF_FFFF)
    optimizer.step()
    assert param.isnan().all()


def test_clipping_by_nan_norm_does_not_turn_bfloat16_into_zero(backend):
    params = [*make_parameters((80,), dtype=torch.bfloat16), *make_parameters((1,))]
    params[0].grad = torch.ones_like(params[0])
    params[1].grad = torch.tensor([-1], dtype=torch.int32).view(torch.float32)
    optim.SGD(params, max_grad_norm=1.0, backend=backend).step()
    assert params[0].isnan().all()
