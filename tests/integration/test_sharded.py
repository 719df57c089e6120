"""FSDP2 and other DTensors on two ranks. The reference is one process that trains on the full batch."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import Parameter

from talweg import optim
from tests.helpers import assert_bitwise_equal, parametrize_classes
from tests.integration.training import (
    assert_compiled,
    assert_parameters_close,
    compute_loss,
    gather_parameters,
    get_mesh,
    make_model,
    shard_model,
    to_full_tensor,
    train_clipped_reference,
    train_model,
)
from tests.integration.worker_pool import run_on_two_ranks
from tests.internals import count_llvm_compilations


def distribute(tensor, placement):
    """Return `tensor` as a DTensor on the default mesh, or an ordinary copy if `placement` is None."""
    if placement is None:
        return tensor.clone()
    return distribute_tensor(tensor, get_mesh(), [placement])


def set_gradients(params, full_gradients):
    """Assign each gradient with the placement of its parameter."""
    for param, full_gradient in zip(params, full_gradients):
        placement = param.placements[0] if isinstance(param, DTensor) else None
        param.grad = distribute(full_gradient, placement)


@parametrize_classes
@run_on_two_ranks
def test_uneven_and_empty_shards_match_single_process(case):
    model = shard_model(make_model(torch.float64))
    optimizer = case.create_optimizer(model.parameters())
    train_model(model, optimizer, split_batch=True)
    reference_model = make_model(torch.float64)
    train_model(reference_model, case.create_reference(reference_model.parameters()))

    assert_parameters_close(model, reference_model, 1e-7)  # torch's NAdam stores `mu_product` in float32.
    assert_compiled(optimizer)
    assert model[4].weight.to_local().numel() == (7 if dist.get_rank() == 0 else 0)
    for param, state in optimizer.state.items():
        assert state.get("step", 6) == 6
        elementwise_states = [value for value in state.values() if value.dim() > 0]
        for value in elementwise_states:
            assert value.shape == param.shape
            assert value.placements == param.placements


@pytest.mark.parametrize("mesh_shape", [(2,), (1, 2), (2, 1)], ids=["sharded", "hybrid", "replicated"])
@run_on_two_ranks
def test_clipping_uses_norm_over_all_shards(mesh_shape, backend):
    model = shard_model(make_model(), get_mesh(*mesh_shape))
    optimizer = optim.AdamW(model.parameters(), lr=0.01, eps=0.01, max_grad_norm=0.1, backend=backend)
    train_model(model, optimizer, split_batch=True)
    reference_model, expected_norm = train_clipped_reference(0.1, lr=0.01, eps=0.01)
    assert_parameters_close(model, reference_model)
    assert optimizer.grad_norm == pytest.approx(expected_norm, rel=1e-5)
    assert optimizer.plan().backends == {backend}


@run_on_two_ranks
def test_mixed_precision_fsdp_does_not_replan_or_recompile_after_first_step():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = shard_model(make_model(), mp_policy=policy)
    optimizer = optim.AdamW(model.parameters(), skip_nonfinite=True)
    train_model(model, optimizer, range(1), split_batch=True)
    compilation_count = count_llvm_compilations()
    train_model(model, optimizer, range(1, 4), split_batch=True)
    assert count_llvm_compilations() == compilation_count
    assert_compiled(optimizer)

    reference_model = shard_model(make_model(), mp_policy=policy)
    train_model(reference_model, torch.optim.AdamW(reference_model.parameters()), range(4), split_batch=True)
    assert_parameters_close(model, reference_model)


@run_on_two_ranks
def test_clipping_with_mixed_placements_matches_single_process():
    placements = [Shard(0), None, Replicate(), Shard(1), Shard(0)]
    reference_params = [Parameter(torch.randn(5, 3)) for _ in placements]
    params = [
        Parameter(distribute(reference_param.detach(), placement))
        for reference_param, placement in zip(reference_params, placements)
    ]
    with pytest.raises(ValueError, match="need norm_group"):
        optim.Adam(params, max_grad_norm=1.0).step()

    optimizer = optim.Adam(params, lr=0.1, eps=0.1, max_grad_norm=1.0, norm_group="local")
    reference = torch.optim.Adam(reference_params, lr=0.1, eps=0.1)
    for _ in range(3):
        gradients = [torch.randn(5, 3) for _ in params]
        set_gradients(params, gradients)
        set_gradients(reference_params, gradients)
        expected_norm = torch.nn.utils.clip_grad_norm_(reference_params, 1.0)
        optimizer.step()
        reference.step()
        assert optimizer.grad_norm == pytest.approx(expected_norm.item(), rel=1e-6)
    torch.testing.assert_close([to_full_tensor(param) for param in params], reference_params)
    assert_compiled(optimizer)


@run_on_two_ranks
def test_partial_gradient_is_reduced_before_step():
    param = Parameter(distribute(torch.zeros(3), Replicate()))
    param.grad = DTensor.from_local(torch.full((3,), 1.0 + dist.get_rank()), get_mesh(), [Partial()])
    optimizer = optim.SGD([param], lr=1.0, skip_nonfinite=True)
    optimizer.step()
    assert_bitwise_equal(param.to_local(), torch.full((3,), -3.0))
    assert optimizer.grad_norm == pytest.approx(math.sqrt(27))


@run_on_two_ranks
def test_norm_group_sums_over_pipeline_stages_with_separate_meshes():
    mesh = get_mesh(2, 1)  # Two pipeline stages of one rank each.
    stage_param = Parameter(distribute_tensor(torch.zeros(1), mesh["inner"], [Shard(0)]))
    stage_param.grad = torch.full_like(stage_param, 3.0 + dist.get_rank())
    with pytest.raises(ValueError, match="need norm_group"):
        optim.SGD([stage_param], max_grad_norm=1.0).step()

    optimizer = optim.SGD([stage_param], max_grad_norm=1.0, norm_group=mesh.get_group("outer"))
    optimizer.step()
    assert optimizer.grad_norm == 5


@run_on_two_ranks
def test_norm_stays_correct_after_in_place_resharding():
    param = Parameter(distribute(torch.zeros(2, 2), Replicate()))
    optimizer = optim.SGD([param], max_grad_norm=1.0)
    for placement in (Replicate(), Shard(0)):
        torch.utils.swap_tensors(param, Parameter(distribute(torch.zeros(2, 2), placement)))
        param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.grad_norm == 2


@run_on_two_ranks
def test_rank_without_gradients_takes_part_in_norm_reduction():
    param = Parameter(distribute(torch.zeros(4), Shard(0)))
    optimizer = optim.Adam([param], max_grad_norm=1.0)
    if dist.get_rank() == 0:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(math.sqrt(2))


@pytest.mark.parametrize("nonfinite_value", [math.nan, math.inf])
@run_on_two_ranks
def test_nonfinite_gradient_on_one_rank_skips_step_on_all_ranks(nonfinite_value):
    model = shard_model(make_model())
    optimizer = optim.NAdam(model.parameters(), skip_nonfinite=True, ema_decay=0.9)

    def get_snapshot():
        states = [
            {key: to_full_tensor(value) for key, value in state.items()} for state in optimizer.state.values()
        ]
        return gather_parameters(model), states

    def inject_nonfinite_gradient():
        if dist.get_rank() == 1:
            model[0].bias.grad.to_local()[0] = nonfinite_value

    train_model(model, optimizer, range(2), split_batch=True)
    expected = get_snapshot()
    train_model(model, optimizer, [2], split_batch=True, before_step=inject_nonfinite_gradient)
    assert_bitwise_equal(get_snapshot(), expected)
    assert optimizer.skipped_steps == 1


@run_on_two_ranks
def test_forward_pass_inside_eval_weights_uses_ema():
    model = shard_model(make_model())
    optimizer = optim.Adam(model.parameters(), lr=0.01, ema_decay=0.5)
    reference_model = make_model()
    reference = torch.optim.Adam(reference_model.parameters(), lr=0.01)
    ema_model = make_model()
    for step in range(4):
        train_model(model, optimizer, [step], split_batch=True)
        train_model(reference_model, reference, [step])
        for ema_param, value in zip(ema_model.parameters(), gather_parameters(reference_model)):
            ema_param.detach().lerp_(value, 0.5)

    train_values = gather_parameters(model)
    with optimizer.eval_weights(), torch.no_grad():
        assert_parameters_close(model, ema_model)
        torch.testing.assert_close(compute_loss(model, 9), compute_loss(ema_model, 9))
    assert_bitwise_equal(gather_parameters(model), train_values)

    train_model(model, optimizer, [4], split_batch=True)
    train_model(reference_model, reference, [4])
    assert_parameters_close(model, reference_model)
    assert_compiled(optimizer)


@run_on_two_ranks
def test_sharded_master_weights_match_float32_training():
    initial_value = torch.randn(5, 40).bfloat16()
    param = Parameter(distribute(initial_value, Shard(0)))
    reference_param = Parameter(initial_value.float())
    optimizer = optim.Adam([param], master_weights=True)
    reference = torch.optim.Adam([reference_param])
    for _ in range(20):
        gradient = torch.randn(5, 40).bfloat16()
        set_gradients([param, reference_param], [gradient, gradient.float()])
        optimizer.step()
        reference.step()
    assert_bitwise_equal(to_full_tensor(param), reference_param.detach().bfloat16())
    assert_compiled(optimizer)


@pytest.mark.parametrize(("state_dtype", "item_size"), [(torch.bfloat16, 2), ("8bit", 1)], ids=str)
@run_on_two_ranks
def test_sharded_compressed_state_stays_close_to_float32(state_dtype, item_size):
    def flatten_parameters(model):
        return torch.cat([value.flatten() for value in gather_parameters(model)])

    model = shard_model(make_model())
    optimizer = optim.Adam(model.parameters(), state_dtype=state_dtype)
    train_model(model, optimizer, split_batch=True)
    reference_model = make_model()
    train_model(reference_model, torch.optim.Adam(reference_model.parameters()))

    expected = flatten_parameters(reference_model)
    error = (flatten_parameters(model) - expected).norm()
    distance_from_initial = (expected - flatten_parameters(make_model())).norm()
    assert error < 0.1 * distance_from_initial

    state_values = [value for state in optimizer.state.values() for value in state.values()]
    assert {value.itemsize for value in state_values if isinstance(value, DTensor)} == {item_size}
    assert_compiled(optimizer)
