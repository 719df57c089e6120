"""Rules with reductions and matrix operations, on every backend, against NumPy references."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import talweg
from talweg import Global, Moment, PerColumn, PerRow, ops, optim
from tests.helpers import make_parameters, save_and_load
from tests.staged_rules import STAGED_RULES, run_reference

MATRIX_SHAPES = [(5, 7), (37, 3), (5, 7), (1, 9), (9, 1), (2, 3, 4, 5), (70, 150)]
parametrize_rules = pytest.mark.parametrize("name", STAGED_RULES)


def to_numpy(tensor):
    return None if tensor is None else tensor.detach().double().cpu().numpy()


def check_against_reference(
    name, params, step_count=3, has_gradient=lambda step, index: True, atol=2e-5, **options
):
    """Step `params` on random gradients, and compare the result with the NumPy reference."""
    initial_values = [to_numpy(param).copy() for param in params]
    optimizer = optim.from_rule(STAGED_RULES[name])(params, **options)
    history = []
    for step in range(step_count):
        for index, param in enumerate(params):
            param.grad = torch.randn_like(param) if has_gradient(step, index) else None
        history.append([to_numpy(param.grad) for param in params])
        optimizer.step()
    if name == "orthogonalized" and params[0].is_cuda and params[0].dtype != torch.float64:
        atol = max(atol, 1e-2)  # the iteration runs in float16 there
    for param, initial_value, gradients in zip(params, initial_values, zip(*history)):
        np.testing.assert_allclose(
            to_numpy(param), run_reference(name, initial_value, gradients), atol=atol, rtol=0
        )
    return optimizer


@parametrize_rules
def test_rule_matches_reference(name, backend):
    shapes = MATRIX_SHAPES + ([(11,), (3,)] if name in ("trust_ratio", "factored") else [])
    optimizer = check_against_reference(name, make_parameters(*shapes), backend=backend)
    assert optimizer.plan().backends == {backend}


@parametrize_rules
def test_float64_rule_matches_reference(name):
    check_against_reference(name, make_parameters(*MATRIX_SHAPES, dtype=torch.float64), atol=1e-11)


@pytest.mark.parametrize("name", ["trust_ratio", "factored", "row_normalized"])
def test_tensors_of_many_chunks_match_reference(name):
    shapes = [(700, 333), (3, 300, 200), (5000, 3, 3), (2, 70_001), (70_001, 2)]
    check_against_reference(name, make_parameters(*shapes), step_count=2)


@parametrize_rules
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_axes_are_logical_whatever_the_memory_order(name, backend):
    params = [
        Parameter(torch.randn(7, 5).T),
        Parameter(torch.randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last)),
        Parameter(torch.randn(6, 10)[:, ::2]),
    ]
    check_against_reference(name, params, backend=backend)


@parametrize_rules
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_parameters_without_gradient_are_left_alone(name, backend):
    params = make_parameters(*[(5, 7)] * 4)
    optimizer = check_against_reference(
        name, params, 5, lambda step, index: index < 3 and (step + index) % 3 != 0, backend=backend
    )
    assert params[3] not in optimizer.state
    assert optimizer.plan().builds == 1


@pytest.mark.parametrize("name", ["row_normalized", "orthogonalized"])
def test_8bit_blocks_may_cross_rows(name, backend):
    params = make_parameters(*[(9, 20), (2, 5, 13)])
    # Three mantissa bits give each momentum a relative error of up to 1/8, in one of two steps of 0.1.
    check_against_reference(name, params, 1, backend=backend, state_dtype="8bit")
    check_against_reference(
        name, params, 2, backend=backend, state_dtype="8bit", atol=0.1 if name[0] == "r" else 0.03
    )


@parametrize_rules
@pytest.mark.cpu
def test_numpy_front_end_matches_reference(name):
    random = np.random.default_rng(0)
    weights = [random.normal(size=shape) for shape in MATRIX_SHAPES]
    weights[1] = np.asfortranarray(weights[1])
    history = [[random.normal(size=shape) for shape in MATRIX_SHAPES] for _ in range(3)]
    expected = [run_reference(name, weight, gradients) for weight, gradients in zip(weights, zip(*history))]
    optimizer = talweg.ArrayOptimizer(weights, STAGED_RULES[name])
    for gradients in history:
        optimizer.step(gradients)
        state_dict = optimizer.state_dict()
        optimizer = talweg.ArrayOptimizer(weights, STAGED_RULES[name])
        optimizer.load_state_dict(state_dict)
    for weight, expected_weight in zip(weights, expected):
        np.testing.assert_allclose(weight, expected_weight, atol=1e-11)


@parametrize_rules
def test_skipped_step_changes_nothing(name, backend):
    params = make_parameters(*[(5, 7), (4, 3)])
    optimizer = check_against_reference(
        name, params, 2, backend=backend, skip_nonfinite=True, max_grad_norm=math.inf
    )
    expected = copy.deepcopy((params, optimizer.state_dict()["state"]))
    params[1].grad[0, 0] = math.nan
    optimizer.step()
    assert_close((params, optimizer.state_dict()["state"]), expected, rtol=0, atol=0)
    assert optimizer.skipped_steps == 1


def test_sparse_gradient_does_not_restrict_a_norm_to_its_rows():
    @talweg.rule
    def lars(x, g, *, lr=0.1):
        return x - lr * ops.norm(x) / ops.norm(g) * g

    param = Parameter(torch.ones(4, 4))
    param.grad = torch.tensor([[3.0, 4, 0, 0], *[[0] * 4] * 3]).to_sparse(1)
    optim.from_rule(lars)([param]).step()
    assert_close(param[0].detach(), torch.tensor([1 - 0.24, 1 - 0.32, 1, 1]))


def test_stateless_rule_that_uses_t_moves_every_row_on_its_first_step():
    @talweg.rule
    def shrink_once(x, g, *, t):
        return ops.where(t == 1, 0.5 * x, x) - g

    param = Parameter(torch.ones(2, 1))
    optimizer = optim.from_rule(shrink_once)([param])
    for _ in range(2):
        param.grad = torch.tensor([[1.0], [0]]).to_sparse(1)
        optimizer.step()
    assert param.flatten().tolist() == [-1.5, 0.5]


def test_complex_tensor_counts_as_pairs_in_a_norm_and_has_no_axes():
    param = Parameter(torch.randn(3, 4, dtype=torch.complex128))
    param.grad = torch.randn_like(param)
    expected = run_reference(
        "trust_ratio", to_numpy(torch.view_as_real(param)), [to_numpy(torch.view_as_real(param.grad))]
    )
    optim.from_rule(STAGED_RULES["trust_ratio"])([param]).step()
    np.testing.assert_allclose(to_numpy(torch.view_as_real(param)), expected)
    with pytest.raises(ValueError, match="parameter 0 is complex"):
        optim.from_rule(STAGED_RULES["factored"])([param]).step()


def test_missing_axis_raises_and_changes_nothing():
    params = make_parameters(*[(2, 2), (3,)])
    expected = copy.deepcopy(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.from_rule(STAGED_RULES["orthogonalized"])(params)
    with pytest.raises(ValueError, match=r"parameter 1 of shape \(3,\).*x.ndim >= 2, got 1"):
        optimizer.step()
    assert_close(params, expected, rtol=0, atol=0)
    assert not optimizer.state


def test_flatten_shows_a_convolution_as_a_matrix_unless_it_is_stacked():
    @talweg.rule(flatten=True)
    def count_columns(x, g, rows: PerRow):
        return 0 * x + x.shape[-1] + 100 * x.ndim, ops.sum(g, axis=-1)

    convolution, experts = make_parameters(*[(2, 3, 4), (2, 3, 4)])
    convolution.grad, experts.grad = torch.ones(2, 3, 4), torch.ones(2, 3, 4)
    optimizer = optim.from_rule(count_columns)(
        [{"params": [convolution]}, {"params": [experts], "stacked": True}]
    )
    optimizer.step()
    assert (convolution.unique().item(), experts.unique().item()) == (212, 304)
    assert_close(optimizer.state[convolution]["rows"], torch.full((2, 1, 1), 12.0))
    assert_close(optimizer.state[experts]["rows"], torch.full((2, 3, 1), 4.0))


@talweg.rule
def adagrad_norm(x, g, total: Global, *, lr=0.1, decay=1.0):
    total = decay * total + ops.global_sum(g**2)
    scaled = g / ops.sqrt(total)
    return x - lr * scaled / ops.global_sum(abs(scaled)) * ops.global_sum(ops.norm(g)), total


def test_global_state_is_shared_by_all_parameters_and_survives_a_checkpoint(backend):
    params = make_parameters(*[(3, 4), (5,)]) + make_parameters(*[(2,)], dtype=torch.float64)
    expected, total = [to_numpy(param).copy() for param in params], 0
    state_dict = None
    for step in range(4):
        if step % 2 == 0:
            optimizer = optim.from_rule(adagrad_norm)(
                [{"params": params[:1]}, {"params": params[1:]}], backend=backend
            )
            if state_dict:
                optimizer.load_state_dict(state_dict)
        for index, param in enumerate(params):
            param.grad = None if index == step else torch.randn_like(param)
        gradients = [0 if param.grad is None else to_numpy(param.grad) for param in params]
        total += sum(np.sum(g**2) for g in gradients)
        factor = sum(np.linalg.norm(g) for g in gradients) / sum(np.abs(g).sum() for g in gradients)
        expected = [x - 0.1 * factor * g for x, g in zip(expected, gradients)]
        optimizer.step()
        state_dict = save_and_load(optimizer.state_dict())
    for param, expected_value in zip(params, expected):
        np.testing.assert_allclose(to_numpy(param), expected_value, atol=1e-6)
        assert optimizer.state[param]["total"].item() == pytest.approx(total)


def test_clearing_the_state_resets_global_state():
    param = Parameter(torch.zeros(1))
    param.grad = torch.full((1,), 3.0)
    optimizer = optim.from_rule(adagrad_norm)([param])
    optimizer.step()
    optimizer.state.clear()
    optimizer.step()
    assert optimizer.state[param]["total"].item() == 9


def test_groups_must_agree_on_the_hyperparameters_of_global_state():
    first, second = make_parameters(*[(2,), (2,)])
    first.grad = torch.ones(2)
    optimizer = optim.from_rule(adagrad_norm)([{"params": [first]}, {"params": [second], "decay": 0.5}])
    with pytest.raises(ValueError, match=r"decay .* must be equal in all, got \[1.0, 0.5\]"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="backward_step"):
        optimizer.backward_step(first.sum())


@talweg.rule
def record_sums(x, g, total: talweg.Scalar, rows: PerRow, columns: PerColumn):
    return x, ops.sum(g**2), ops.sum(g, axis=-1), ops.sum(g, axis=-2)


def test_sum_of_100_million_elements_is_accurate():
    param = Parameter(torch.empty(10_000, 10_000))
    param.grad = param.detach().fill_(0.1)
    optimizer = optim.from_rule(record_sums)([param])
    optimizer.step()
    value, state = float(np.float32(0.1)), optimizer.state[param]
    assert state["total"].item() == pytest.approx(1e8 * value**2, rel=1e-9)
    for key in ("rows", "columns"):
        assert_close(state[key], torch.full_like(state[key], 1e4 * value), rtol=1e-7, atol=0)


@pytest.mark.cpu
def test_sums_do_not_depend_on_the_thread_count():
    param = Parameter(torch.randn(3000, 777, dtype=torch.float64))
    param.grad = torch.randn_like(param)
    states, original_count = [], torch.get_num_threads()
    try:
        for thread_count in (1, 2, 5):
            torch.set_num_threads(thread_count)
            optimizer = optim.from_rule(record_sums)([param])
            optimizer.step()
            states.append(optimizer.state[param])
    finally:
        torch.set_num_threads(original_count)
    assert_close(states[1:], states[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [0, 1e5, 1e22])
def test_orthogonalize_is_scale_invariant_and_keeps_zero(scale):
    @talweg.rule
    def polar(x, g, m: Moment):
        return ops.orthogonalize(g), g

    reference, scaled = make_parameters(*[(3, 6, 4), (3, 6, 4)])
    reference.grad = torch.randn_like(reference)
    scaled.grad = scale * reference.grad
    optim.from_rule(polar)([reference, scaled]).step()
    assert_close(scaled, reference * bool(scale), atol=3e-2 if scaled.is_cuda else 1e-4, rtol=0)
    assert_close(torch.linalg.svdvals(reference), torch.ones(3, 4), atol=0.15, rtol=0)


def test_failing_eigh_is_retried_in_float64(monkeypatch):
    eigh = torch.linalg.eigh

    def fail_in_float32(matrices):
        if matrices.dtype == torch.float32:
            raise torch.linalg.LinAlgError("did not converge")
        return eigh(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", fail_in_float32)
    check_against_reference("whitened", make_parameters(*[(4, 6)] * 2))


def test_conditional_matrix_operation_runs_only_on_its_steps(monkeypatch):
    eigh, calls = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrices: calls.append(len(matrices)) or eigh(matrices))
    check_against_reference("whitened", make_parameters(*[(4, 6)] * 3), step_count=4)
    assert calls == [3, 3]
