"""Inputs on which other implementations of the matrix rules have failed, and invalid arguments."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from talweg import optim
from talweg.engine import workspace
from tests.helpers import assert_bitwise_equal, clone_parameters, make_parameters, run_steps, save_and_load
from tests.optim.matrix.reference import (
    apply_gradients,
    compute_relative_error,
    get_iteration_tolerance,
    make_language_model,
    parametrize_matrix_classes,
    set_gradients,
)

parametrize_muon_classes = pytest.mark.parametrize("cls", [optim.Muon, optim.NorMuon])


def assert_state_is_finite(optimizer):
    assert all(value.isfinite().all() for state in optimizer.state.values() for value in state.values())


@parametrize_matrix_classes
def test_zero_gradient_gives_zero_update(cls, backend):
    param = nn.Parameter(torch.ones(4, 9))
    optimizer = cls([param], weight_decay=0, backend=backend)
    param.grad = torch.zeros(4, 9)
    for _ in range(2):
        optimizer.step()
    assert (param == 1).all()
    assert_state_is_finite(optimizer)


@parametrize_matrix_classes
@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_zero_row_and_column_get_zero_update(cls, shape):
    gradients = torch.randn(12, *shape)
    gradients[:, 0] = gradients[:, :, 0] = 0
    weight = apply_gradients(partial(cls, lr=0.1), torch.zeros(shape), gradients)
    assert (weight[0] == 0).all() and (weight[:, 0] == 0).all()
    assert weight.isfinite().all() and (weight[1:, 1:] != 0).all()


def test_soap_starts_at_the_first_nonzero_gradient():
    weight, *gradients = torch.randn(13, 5, 5, dtype=torch.float64)
    expected = apply_gradients(optim.SOAP, weight, gradients)
    assert_bitwise_equal(apply_gradients(optim.SOAP, weight, [0 * weight, *gradients]), expected)


@parametrize_muon_classes
@pytest.mark.parametrize("scale", [1e5, 1e12, 1e22])
def test_update_does_not_depend_on_gradient_scale(cls, scale, backend):
    weight, gradients = torch.zeros(6, 20), torch.randn(2, 6, 20)
    actual, expected = (
        apply_gradients(partial(cls, backend=backend), weight, gradients * factor) for factor in (scale, 1)
    )
    assert compute_relative_error(actual, expected) < get_iteration_tolerance(weight)


@parametrize_matrix_classes
@pytest.mark.parametrize("master_weights", [False, True])
def test_bfloat16_weights_progress_as_float32(cls, master_weights):
    weight = torch.empty(64, 64).uniform_(0.5, 1).bfloat16()
    gradients = (torch.randn(64, 64) + 0.5 * torch.randn(100, 64, 64)).bfloat16()
    create_optimizer = partial(cls, lr=1e-4, master_weights=master_weights)
    actual, expected = (
        apply_gradients(create_optimizer, weight.to(dtype), gradients).double() - weight
        for dtype in (torch.bfloat16, torch.float32)
    )
    # Rounding is random for each element, so compare the progress along the expected direction.
    if master_weights:  # the weight shows only the top half of the master weight
        expected = (weight + expected).bfloat16().double() - weight
    assert ((actual * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.2)


@parametrize_muon_classes
def test_momentum_and_gradient_are_not_normalized_in_place(cls):
    (param,) = make_parameters((6, 20), dtype=torch.bfloat16)
    gradient = torch.randn_like(param)
    param.grad = gradient.clone()
    optimizer = cls([param], momentum=0.5, nesterov=False)
    optimizer.step()
    assert_bitwise_equal(param.grad, gradient)
    assert_bitwise_equal(optimizer.state[param]["momentum_buffer"], gradient / 2)


@parametrize_matrix_classes
@pytest.mark.parametrize("shape", [(8, 2, 2, 2), (64, 64, 1, 1), (1, 2, 3, 3), (5, 1, 1, 1)])
def test_channels_last_convolution_matches_contiguous_matrix(cls, shape):
    weight, *gradients = (
        torch.randn(shape, dtype=torch.float64).to(memory_format=torch.channels_last) for _ in range(4)
    )
    actual = apply_gradients(lambda params: cls([{"params": params, "use_muon": True}]), weight, gradients)
    expected = apply_gradients(cls, weight.flatten(1), [gradient.flatten(1) for gradient in gradients])
    assert actual.stride() == weight.stride()
    torch.testing.assert_close(actual.flatten(1), expected)


@parametrize_matrix_classes
@pytest.mark.parametrize("frozen", ["one_matrix", "matrices", "others"])
def test_parameters_without_gradient_stay_unchanged(cls, frozen):
    model, initial_model = make_language_model(), make_language_model()
    matrix_names = {"1.weight", "3.weight"}
    frozen_names = {
        "one_matrix": {"1.weight"},
        "matrices": matrix_names,
        "others": model.state_dict().keys() - matrix_names,
    }[frozen]
    for name in frozen_names:
        model.get_parameter(name).requires_grad_(frozen == "one_matrix")
    optimizer = cls(model, max_grad_norm=1)
    for seed in range(3):
        set_gradients([param for name, param in model.named_parameters() if name not in frozen_names], seed)
        optimizer.step()
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    for name, param in model.named_parameters():
        assert param.equal(initial_model.get_parameter(name)) == (name in frozen_names)


def test_soap_descends_on_rank_1_gradients():
    gradient = torch.randn(6, 1) * torch.randn(1, 20)
    weight = apply_gradients(optim.SOAP, torch.zeros(6, 20), [gradient] * 25)
    assert weight.isfinite().all()
    assert (weight * gradient).sum() < 0


@pytest.mark.parametrize("function_name", ["eigh", "qr"])
@pytest.mark.parametrize("fails_in_float64", [False, True])
def test_soap_completes_its_step_if_a_decomposition_fails(function_name, fails_in_float64, monkeypatch):
    decompose = getattr(torch.linalg, function_name)
    failure_dtypes = []

    def decompose_or_fail(matrices):
        if fails_in_float64 or matrices.dtype != torch.float64:
            failure_dtypes.append(matrices.dtype)
            raise torch.linalg.LinAlgError("the algorithm failed to converge")
        return decompose(matrices)

    params = make_parameters((5, 5))
    reference_params = clone_parameters(params)
    run_steps(optim.SOAP(reference_params, precondition_frequency=2), 5)
    monkeypatch.setattr(torch.linalg, function_name, decompose_or_fail)
    optimizer = run_steps(optim.SOAP(params, precondition_frequency=2), 5)
    assert failure_dtypes
    assert_state_is_finite(optimizer)
    basis = optimizer.state[params[0]]["left_basis"]
    torch.testing.assert_close(basis.T @ basis, torch.eye(5))
    if not fails_in_float64:
        torch.testing.assert_close(params, reference_params, rtol=0, atol=1e-4)


@parametrize_matrix_classes
def test_workspace_does_not_grow_with_depth(cls, monkeypatch):
    for name in ("MAX_CPU_BUCKET_BYTES", "MAX_ACCELERATOR_BUCKET_BYTES"):
        monkeypatch.setattr(workspace, name, 2**17)
    initialize = workspace.Workspace.__init__
    sizes_by_address = {}

    def record_arrays(self, *args):
        initialize(self, *args)
        storages = [array.untyped_storage() for array in self.arrays.values()]
        sizes_by_address.update({storage.data_ptr(): storage.nbytes() for storage in storages})

    monkeypatch.setattr(workspace.Workspace, "__init__", record_arrays)

    def count_workspace_bytes(layer_count):
        sizes_by_address.clear()
        run_steps(cls(make_parameters(*[(64, 64), (64, 96)] * layer_count), max_grad_norm=1), 1)
        return sum(sizes_by_address.values())

    # Only a few scalars are kept per tensor.
    assert count_workspace_bytes(24) - count_workspace_bytes(8) < 32 * 128


@parametrize_muon_classes
@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4)])
def test_bare_tensor_that_is_no_matrix_raises(cls, shape):
    with pytest.raises(ValueError, match=r"parameter 1 has shape .* pass the model"):
        cls(make_parameters((2, 2), shape))


@parametrize_matrix_classes
def test_rejected_group_is_not_added(cls):
    optimizer = cls(make_parameters((2, 2)))
    with pytest.raises(ValueError, match=r"parameter 1 has shape \(3,\)"):
        optimizer.add_param_group({"params": make_parameters((3,)), "use_muon": True})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (optim.Muon, "ns_steps", 100),
        (optim.Muon, "ns_steps", 2.5),
        (optim.Muon, "ns_coefficients", (1, 2)),
        (optim.Muon, "ns_coefficients", "polar"),
        (optim.Muon, "adjust_lr_fn", "rms"),
        (optim.Muon, "adamw_betas", (0.9,)),
        (optim.NorMuon, "beta2", 1),
        (optim.SOAP, "precondition_frequency", 0),
        (optim.SOAP, "max_precondition_dim", 0),
    ],
)
def test_invalid_hyperparameter_raises_in_the_constructor(cls, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        cls(make_parameters((2, 2)), **{name: value})


@parametrize_matrix_classes
def test_groups_that_deepspeed_flattens_raise(cls):
    optimizer = cls(make_parameters((2, 2), (2, 2)))
    optimizer.param_groups[0]["params"] = make_parameters((8,))  # as in ZeRO stages 1 and 2
    with pytest.raises(RuntimeError, match="flattened shards"):
        run_steps(optimizer, 1)

    model = make_language_model()
    model[1].weight.ds_id = 0  # as in ZeRO stage 3
    with pytest.raises(ValueError, match="flattened shards"):
        cls(model)


def test_soap_decomposes_only_on_the_first_step_and_on_refreshes():
    with (
        mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh,
        mock.patch("torch.linalg.qr", wraps=torch.linalg.qr) as qr,
    ):
        run_steps(optim.SOAP(make_parameters((5, 5), (5, 5))), 25)
    assert (eigh.call_count, qr.call_count) == (2, 4)  # one call per side for both matrices
