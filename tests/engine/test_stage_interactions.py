"""Reductions and matrix operations combined with conditions, storage formats, sparsity and aliasing."""

import copy

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import talweg
from talweg import Global, Moment, Square, ops, optim
from talweg.optim.adapter import TorchAdapter
from tests.helpers import make_parameters


def test_global_sum_under_a_condition_includes_tensors_that_select_the_other_branch(backend):
    @talweg.rule
    def use_total_on_second_step(x, g, *, t):
        return x + ops.where(t == 2, ops.global_sum(ops.norm(g)), 0)

    early, late = Parameter(torch.zeros(4)), Parameter(torch.zeros(4))
    optimizer = optim.from_rule(use_total_on_second_step)([early, late], backend=backend)
    early.grad = torch.ones(4)
    optimizer.step()
    late.grad = torch.full((4,), 5.0)
    optimizer.step()
    assert (early.tolist(), late.tolist()) == ([2 + 10] * 4, [0] * 4)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.bfloat16, None), (torch.float16, None), (torch.float32, "8bit")]
)
def test_row_and_column_values_are_stored_in_narrow_formats(dtype, state_dtype, backend):
    @talweg.rule
    def store_sums(x, g, m: Moment, v: Square):
        return ops.sum(g, axis=-1) + ops.mean(m + v), ops.sum(g, axis=-2), ops.sum(g, axis=-1)

    param = Parameter(torch.zeros(2, 2, dtype=dtype))
    param.grad = torch.tensor([[1, 2], [3, 4]], dtype=dtype)
    optimizer = optim.from_rule(store_sums)([param], backend=backend, state_dtype=state_dtype)
    optimizer.step()
    assert param.tolist() == [[3, 3], [7, 7]]
    optimizer.step()
    assert param.tolist() == [[13, 13], [17, 17]]


def test_half_precision_orthogonalization_may_feed_another_matrix_operation(monkeypatch):
    @talweg.rule
    def multiply_factors(x, g):
        polar = ops.orthogonalize(g, [(1.5, -0.5, 0)] * 12)
        return polar @ (polar.T @ g)

    monkeypatch.setattr(TorchAdapter, "get_iteration_dtype", lambda self, array: "float16")  # as on a GPU
    param = Parameter(torch.zeros(2, 3))
    param.grad = torch.tensor([[2.0, 1, 0], [0, 1, 3]])
    optim.from_rule(multiply_factors)([param]).step()
    assert_close(param.detach(), param.grad, atol=0.02, rtol=0)


def test_copies_of_aliased_weights_keep_both_updates_under_clipping():
    @talweg.rule
    def subtract_row_sums(x, g):
        return x - ops.sum(g, axis=-1)

    memory = torch.zeros(2, 3)
    params = [Parameter(memory), Parameter(memory.T)]
    for param in params:
        param.grad = torch.ones_like(param)
    optim.from_rule(subtract_row_sums)(params, max_grad_norm=100).step()
    assert memory.tolist() == [[-3 - 2] * 3] * 2


def test_sparse_rule_raises_if_a_reduction_needs_the_unlisted_entries():
    @talweg.rule(sparse=True)
    def scale_by_weight_norm(x, g):
        return x - ops.norm(x) * g

    param = Parameter(torch.ones(2, 2))
    param.grad = torch.tensor([[1.0, 1], [0, 0]]).to_sparse(1)
    with pytest.raises(ValueError, match="no reduction to which the other entries contribute"):
        optim.from_rule(scale_by_weight_norm)([param]).step()
    assert param.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_sparse_rule_may_reduce_any_multiple_of_the_gradient(backend):
    @talweg.rule(sparse=True)
    def normalize(x, g):
        return 2 * x - g / ops.sum(abs(g)) - ops.global_sum(ops.norm(x * g))

    param = Parameter(torch.ones(2, 2))
    param.grad = torch.tensor([[3.0, -4], [0, 0]]).to_sparse(1)
    optim.from_rule(normalize)([param], maximize=True, backend=backend).step()
    assert_close(param.detach(), torch.tensor([[2 + 3 / 7 - 5, 2 - 4 / 7 - 5], [1, 1]]))


@pytest.mark.parametrize("shapes", [[(2,), (2, 2)], [(2, 2), (2,)]])
def test_global_state_must_have_one_formula_for_all_parameters(shapes):
    @talweg.rule
    def count_matrix_steps(x, g, count: Global):
        return x - count * g - g, count + 1 if x.ndim == 2 else count

    params = make_parameters(*shapes)
    expected = copy.deepcopy(params)
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="must update its Global state with the same formula"):
        optim.from_rule(count_matrix_steps)(params).step()
    assert_close(params, expected, rtol=0, atol=0)


def test_unchanged_state_keeps_its_shape_in_a_reduction():
    @talweg.rule
    def count_elements(x, g, m: Moment):
        return x + ops.sum(m + 1), m

    param = Parameter(torch.zeros(3))
    param.grad = torch.ones(3)
    optim.from_rule(count_elements)([param]).step()
    assert param.tolist() == [3, 3, 3]


def test_caller_of_a_flattening_rule_must_flatten_too():
    @talweg.rule(flatten=True)
    def add_row_sums(x, g):
        return x + ops.sum(g, axis=-1)

    def call_rule(x, g):
        return add_row_sums(x, g)

    param = Parameter(torch.zeros(1, 2, 3))
    param.grad = torch.ones(1, 2, 3)
    with pytest.raises(ValueError, match="define its caller with flatten=True too"):
        optim.from_rule(talweg.rule(call_rule))([param]).step()
    optim.from_rule(talweg.rule(call_rule, flatten=True))([param]).step()
    assert param.unique().tolist() == [6]


def test_evaluation_weights_may_branch_on_ndim():
    @talweg.rule
    def descend(x, g):
        return x - g

    descend.reports(lambda x: x + x.ndim)
    params = [Parameter(torch.ones(shape)) for shape in [(1,), (1, 1, 1)]]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.from_rule(descend)(params)
    optimizer.step()
    with optimizer.eval_weights():
        assert [param.item() for param in params] == [1, 3]


def test_evaluation_weights_that_read_a_size_raise_before_training():
    @talweg.rule
    def descend(x, g):
        return x - g

    descend.reports(lambda x: x / x.size)
    param = Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    with pytest.raises(talweg.RuleError, match="keep a norm or a size in a Scalar state"):
        optim.from_rule(descend)([param]).step()


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2, 2)])
def test_decompositions_accept_empty_tensors(shape, backend):
    @talweg.rule
    def rotate(x, g):
        values, vectors = ops.eigh(g @ g.T)
        return x - vectors @ ops.sorting_permutation(values) @ g @ ops.qr(g.T @ g)[0]

    param = Parameter(torch.zeros(shape))
    param.grad = torch.zeros(shape)
    for optimizer_class in (optim.from_rule(rotate), optim.SOAP):
        optimizer = optimizer_class([param], backend=backend)
        optimizer.step()
        assert optimizer.state[param]["step"] == 1
