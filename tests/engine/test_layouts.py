"""Parameters and gradients that are not contiguous float32 tensors: strides, dtypes, sparsity, subclasses."""

import warnings

import pytest
import torch
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

from talweg import optim
from tests.helpers import (
    ADAM,
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    make_parameters,
    parametrize_classes,
    run_steps,
    to_float64,
)
from tests.oracles import OptimizerCase

DENSE_TENSOR_FACTORIES = {
    "channels_last": lambda: torch.randn(4, 3, 5, 2).to(memory_format=torch.channels_last),
    "permuted": lambda: torch.randn(2, 1, 3, 4).permute(2, 0, 3, 1),
    "unaligned": lambda: torch.randn(40)[3:],
    "complex64": lambda: torch.randn(3, 5, dtype=torch.complex64).T,
    "complex128": lambda: torch.randn((), dtype=torch.complex128),
    "float64": lambda: torch.randn(9, dtype=torch.float64),
    "empty": lambda: torch.randn(0, 3),
}
GRADIENT_FACTORIES = {
    "transposed": lambda param: torch.randn(param.shape[::-1], dtype=param.dtype).T,
    "broadcast": lambda param: torch.randn((), dtype=param.dtype).expand_as(param),
    "non_dense": lambda param: torch.randn(*param.shape, 2, dtype=param.dtype)[..., 0],
    "conjugate_view": lambda param: torch.randn_like(param).conj(),
    "negative_view": lambda param: torch.randn_like(param)._neg_view(),
    "sparse": lambda param: (torch.randn_like(param) * (torch.rand(param.shape) < 0.3)).to_sparse(),
}


def make_sparse_row_gradient(param):
    """Return an uncoalesced gradient like that of a sparse embedding, with row 1 listed twice."""
    row_indices = [[1, 4, 1]]
    rows = torch.randn(3, param.shape[1])
    return torch.sparse_coo_tensor(row_indices, rows, param.shape, check_invariants=True)


@parametrize_classes
def test_dense_layouts_and_dtypes_match_reference_and_keep_strides(case, backend):
    params = [Parameter(make_tensor()) for make_tensor in DENSE_TENSOR_FACTORIES.values()]
    initial_strides = [param.stride() for param in params]
    comparison = OracleComparison(case, params, backend=backend).step_and_compare(3)
    assert comparison.optimizer.plan().backends == {backend}
    assert [param.stride() for param in params] == initial_strides


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("gradient_layout", GRADIENT_FACTORIES)
def test_gradient_of_any_layout_matches_reference_and_is_not_modified(gradient_layout, dtype, backend):
    (param,) = make_parameters((6, 6), dtype=dtype)
    comparison = OracleComparison(ADAM, [param], backend=backend).step_and_compare()
    gradient = GRADIENT_FACTORIES[gradient_layout](param)
    gradient_values = to_float64(gradient)
    param.grad = gradient
    comparison.step_and_compare(2, make_gradient=None)
    comparison.step_and_compare()  # Returns to a contiguous gradient.
    assert_bitwise_equal(to_float64(gradient), gradient_values)
    assert comparison.optimizer.plan().backends == {backend}


@pytest.mark.parametrize("gradient_dtype", [torch.bfloat16, torch.float64], ids=str)
def test_gradient_of_different_dtype_matches_reference(gradient_dtype, backend):
    (param,) = make_parameters((40,))
    comparison = OracleComparison(ADAM, [param], backend=backend).step_and_compare()
    param.grad.data = param.grad.data.to(gradient_dtype)
    comparison.step_and_compare(2, make_gradient=None)


def test_gradient_shared_by_two_parameters_causes_no_replanning():
    comparison = OracleComparison(ADAM, make_parameters((5,), (5,)))
    shared_gradient = torch.randn(5)
    for param in comparison.params:
        param.grad = shared_gradient
    comparison.step_and_compare(3, make_gradient=None)
    assert comparison.optimizer.plan().builds == 1


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"state_dtype": "8bit", "ema_decay": 0.5}], ids=str)
def test_non_dense_parameter_matches_dense_copy_and_alone_falls_back_to_eager(options):
    base_tensor = torch.randn(20, 10)
    values_outside_view = base_tensor[:, 6:].clone()
    params = [Parameter(base_tensor[:, :6].T), *make_parameters((9,))]
    dense_params = clone_parameters(params)
    optimizer = run_steps(optim.Adam(params, **options), 3)
    run_steps(optim.Adam(dense_params, **options), 3)
    torch.testing.assert_close(params, dense_params)
    assert_bitwise_equal(base_tensor[:, 6:], values_outside_view)
    assert [placement.backend for placement in optimizer.plan().placements] == ["eager", "llvm"]


def test_conjugate_view_parameter_matches_reference():
    param = Parameter(torch.randn(7, dtype=torch.complex64).conj())
    OracleComparison(ADAM, [param]).step_and_compare(3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_wrapper_subclass_matches_ordinary_tensor(dtype):
    (param,) = make_parameters((3, 5), dtype=dtype)
    subclass_param = TwoTensor(param.detach().clone(), param.detach().clone()).requires_grad_()
    optimizer = optim.Adam([param], lr=0.1)
    subclass_optimizer = optim.Adam([subclass_param], lr=0.1)
    for _ in range(3):
        param.grad = torch.randn_like(param)
        subclass_param.grad = TwoTensor(param.grad.clone(), param.grad.clone())
        optimizer.step()
        subclass_optimizer.step()
    torch.testing.assert_close(subclass_param.b, param.data)
    assert subclass_optimizer.plan().builds == 1


def test_meta_device_parameter_increments_step_count():
    param = torch.empty(4, device="meta", requires_grad=True)
    param.grad = torch.empty_like(param)
    optimizer = optim.Adam([param])
    optimizer.step()
    assert optimizer.state[param]["step"] == 1


def test_missing_gradients_cause_no_replanning(backend):
    def make_optional_gradient(param):
        return torch.randn_like(param) if torch.rand(()) < 0.5 else None

    params = make_parameters((20,), (5,), (0,), (33,))
    comparison = OracleComparison(OptimizerCase("NAdam"), params, backend=backend).step_and_compare()
    comparison.step_and_compare(8, make_optional_gradient)
    assert comparison.optimizer.plan().builds == 1


def test_frozen_parameters_of_any_dtype_get_no_state():
    frozen_params = [
        Parameter(torch.ones(3, dtype=dtype), requires_grad=False) for dtype in (torch.uint8, torch.float16)
    ]
    (trainable_param,) = make_parameters((3,))
    trainable_param.grad = torch.ones(3)
    optimizer = optim.Adam([*frozen_params, trainable_param], ema_decay=0.9)
    optimizer.step()
    assert [id(param) for param in optimizer.state] == [id(trainable_param)]


@parametrize_classes
def test_sparse_gradient_matches_dense_reference(case):
    OracleComparison(case, make_parameters((6, 4))).step_and_compare(3, make_sparse_row_gradient)


@pytest.mark.parametrize(
    "case",
    [OptimizerCase("SGD"), OptimizerCase("Adagrad", {"initial_accumulator_value": 0.3, "maximize": True})],
    ids=str,
)
def test_sparse_update_allocates_no_dense_temporary(case):
    (param,) = make_parameters((50_000, 4))  # 800,000 bytes
    comparison = OracleComparison(case, [param], max_grad_norm=1e9)
    comparison.step_and_compare(2, make_sparse_row_gradient)
    optimizer = comparison.optimizer
    assert optimizer.grad_norm == pytest.approx(to_float64(param.grad).norm().item())

    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 10_000
    assert "only its rows" in optimizer.plan()


@pytest.mark.cpu
def test_sparse_gradient_with_momentum_matches_torch_and_is_not_made_dense():
    params = make_parameters((50_000, 4))  # 800,000 bytes
    reference_params = clone_parameters(params)
    optimizer = optim.SGD(params, lr=0.1, momentum=0.9)
    reference = torch.optim.SGD(reference_params, lr=0.1, momentum=0.9)
    for rows in ([7, 49_999, 7, 0], [], [3, 3, 3], [7]):
        gradient = torch.sparse_coo_tensor(
            torch.tensor([rows], dtype=torch.long),
            torch.randn(len(rows), 4),
            (50_000, 4),
            check_invariants=True,
        )
        params[0].grad, reference_params[0].grad = gradient, gradient.clone()
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
        reference.step()
        torch.testing.assert_close(params, reference_params)
    assert max(event.cpu_memory_usage for event in profile.events()) < 10_000


@pytest.mark.parametrize("sparse_backend", ["auto", "eager"])
@pytest.mark.parametrize("class_name", ["SGD", "Adagrad", "AdamW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize(
    ("shape", "sparse_dim"), [((), 0), ((9,), 1), ((9, 1), 1), ((5, 3, 2), 1), ((5, 3, 2), 2)]
)
def test_uncoalesced_gradient_of_transposed_weight_matches_dense_gradient(
    shape, sparse_dim, dtype, class_name, sparse_backend
):
    param = Parameter(torch.randn(shape[::-1], dtype=dtype).permute(tuple(reversed(range(len(shape))))))
    (reference_param,) = clone_parameters([param])
    optimizer = getattr(optim, class_name)([param], lr=0.1, backend=sparse_backend)
    reference = getattr(torch.optim, class_name)([reference_param], lr=0.1)
    for _ in range(3):
        values = torch.randn(4, *shape[sparse_dim:], dtype=dtype)
        indices = torch.randint(3, (sparse_dim, 4))
        param.grad = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        reference_param.grad = param.grad.to_dense()
        optimizer.step()
        reference.step()
    torch.testing.assert_close(param, reference_param)


@pytest.mark.cpu
@pytest.mark.parametrize("row", [-1, 6])
@pytest.mark.parametrize("class_name", ["SGD", "Adagrad"])
def test_sparse_row_out_of_range_raises_and_changes_no_weight(class_name, row):
    (param,) = make_parameters((6, 4))
    expected = param.detach().clone()
    param.grad = torch.sparse_coo_tensor([[2, row]], torch.ones(2, 4), (6, 4), check_invariants=False)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        getattr(optim, class_name)([param]).step()
    assert torch.equal(param, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("SGD", {"maximize": True, "max_grad_norm": 0.5}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("Adamax", {}),  # Its state does not stay zero.
        ("RMSprop", {"momentum": 0.9, "centered": True}),
    ],
    ids=str,
)
def test_rows_that_are_listed_rarely_or_never_match_dense_gradient(class_name, options, dtype):
    sparse_params = make_parameters((40, 24), (3, 2), dtype=dtype)
    dense_params = clone_parameters(sparse_params)
    optimizers = [
        getattr(optim, class_name)([{"params": params[1:]}, {"params": params[:1], "lr": 0.1}], **options)
        for params in (sparse_params, dense_params)
    ]
    for rows in ([3, 39, 3], [20], [], [0, 20]):
        indices = torch.tensor([rows], dtype=torch.long)
        values = torch.randn(len(rows), 24, dtype=dtype)
        sparse_params[0].grad = torch.sparse_coo_tensor(indices, values, (40, 24), check_invariants=True)
        dense_params[0].grad = sparse_params[0].grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[1]["lr"] *= 0.5
    torch.testing.assert_close(sparse_params, dense_params)
    torch.testing.assert_close(*(list(optimizer.state.values()) for optimizer in optimizers))


def test_small_repeated_entries_are_summed_before_they_are_rounded():
    param = Parameter(torch.ones(2, 3))
    indices, values = torch.zeros(1, 10_000, dtype=torch.long), torch.full((10_000, 3), 2e-5)
    param.grad = torch.sparse_coo_tensor(indices, values, (2, 3), check_invariants=True)
    optim.SGD([param], lr=1e-3).step()
    assert param[:, 0].tolist() == pytest.approx([0.9998, 1])


def test_sparse_gradient_of_view_changes_only_that_view():
    flat = torch.zeros(12)
    param = Parameter(flat[4:8])
    param.grad = torch.tensor([1.0, 0, 0, 0]).to_sparse()
    optim.SGD([param], lr=1.0).step()
    assert flat.tolist() == [0] * 4 + [-1] + [0] * 7


def test_weight_decay_updates_all_rows_under_sparse_gradient():
    case = OptimizerCase("SGD", {"weight_decay": 0.1})
    OracleComparison(case, make_parameters((6, 4))).step_and_compare(2, make_sparse_row_gradient)


def test_sparse_parameter_matches_torch():
    def train_with(optimizer_class):
        param = Parameter(torch.eye(3).to_sparse())
        optimizer = optimizer_class([param], lr=0.5, momentum=0.9)
        for _ in range(2):
            param.grad = torch.ones(3, 3).triu().to_sparse()
            optimizer.step()
        return to_float64(param)

    torch.testing.assert_close(train_with(optim.SGD), train_with(torch.optim.SGD))


def test_overlapping_parameters_are_updated_sequentially(backend):
    initial_values = torch.randn(100_000, dtype=torch.float64)

    def train_with(optimizer_class, **options):
        base_tensor = initial_values.clone()
        first_view = Parameter(base_tensor[:70_000])
        second_view = Parameter(base_tensor[100:])
        with warnings.catch_warnings(action="ignore"):  # torch warns about the duplicate parameter.
            run_steps(
                optimizer_class([first_view, second_view, first_view], weight_decay=100.0, **options), 2
            )
        return base_tensor

    actual = train_with(optim.AdamW, backend=backend)
    torch.testing.assert_close(actual, train_with(torch.optim.AdamW, foreach=False))


def test_step_increments_autograd_version_of_updated_parameters_only():
    updated_param, skipped_param = make_parameters((3,), (3,))
    optimizer = run_steps(optim.Adam([updated_param, skipped_param]), 1)
    updated_loss = (updated_param * updated_param).sum()
    skipped_loss = (skipped_param * skipped_param).sum()
    skipped_param.grad = None
    optimizer.step()
    skipped_loss.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        updated_loss.backward()


def test_state_created_in_inference_mode_is_not_an_inference_tensor():
    (param,) = make_parameters((5,))
    optimizer = ADAM.create_optimizer([param])
    param.grad = torch.randn(5)
    with torch.inference_mode():
        optimizer.step()
    assert not optimizer.state[param]["exp_avg"].is_inference()
