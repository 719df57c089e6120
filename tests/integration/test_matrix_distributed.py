"""Matrix rules under FSDP and DDP, on two and three ranks. The reference is one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from talweg import optim
from talweg.backends import linear_algebra
from tests.helpers import assert_bitwise_equal
from tests.integration.training import (
    assert_compiled,
    assert_parameters_close,
    gather_parameters,
    get_mesh,
    make_model,
    shard_model,
    to_full_tensor,
    train_model,
)
from tests.integration.worker_pool import run_on_two_ranks, run_on_world_size_ranks
from tests.optim.matrix.reference import parametrize_matrix_classes

parametrize_world_sizes = pytest.mark.parametrize("world_size", [2, 3])

# SOAP's first eigenbasis is arbitrary within the null space of a gradient, so equal results need equal bits.
# Whole gradients are therefore distributed, not averaged.
SHAPES = [(7, 5)] * 4 + [(1, 6)] * 2 + [(2, 9), (5, 2, 2, 2)]


def make_matrices(shapes, mesh=None, placements=None):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    return [
        nn.Parameter(distribute_tensor(tensor, mesh, placements) if mesh else tensor) for tensor in tensors
    ]


def step_on_seed(optimizer, params, seed, missing_indices=()):
    torch.manual_seed(seed)
    for index, param in enumerate(params):
        gradient = torch.randn(param.shape, dtype=param.dtype)
        if hasattr(param, "placements"):
            gradient = distribute_tensor(gradient, param.device_mesh, param.placements, src_data_rank=None)
        param.grad = None if index in missing_indices else gradient
    optimizer.step()


def assert_sharded_matches_single_process(cls, shapes, mesh, placements, stacked=False, **options):
    results = []
    for params in (make_matrices(shapes, mesh, placements), make_matrices(shapes)):
        if cls is optim.SOAP:
            options["precondition_frequency"] = 2
        group = {"params": params, "use_muon": True, "stacked": stacked}
        optimizer = cls([group], lr=0.1, norm_group="local", **options)
        for seed, missing_indices in enumerate([[0], [], [1, 4, 5], range(len(shapes)), [], []]):
            step_on_seed(optimizer, params, seed, missing_indices)
        results.append(list(map(to_full_tensor, params)))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@parametrize_world_sizes
@pytest.mark.parametrize(
    ("cls", "dim"),
    [(optim.Muon, 0), (optim.Muon, 1), (optim.NorMuon, 0), (optim.NorMuon, 1), (optim.SOAP, 0)],
)
@run_on_world_size_ranks
def test_uneven_and_empty_shards_with_missing_gradients_match_single_process(cls, dim, world_size):
    assert_sharded_matches_single_process(cls, SHAPES, get_mesh(world_size), [Shard(dim)])


@run_on_two_ranks
def test_soap_rejects_sharded_columns():
    params = make_matrices([(7, 5)], get_mesh(), [Shard(1)])
    with pytest.raises(ValueError, match=r"parameter 0 of shape \(7, 5\) cannot be updated"):
        step_on_seed(optim.SOAP(params), params, 0)


@parametrize_matrix_classes
@run_on_two_ranks
def test_common_options_match_single_process(cls, backend):
    options = {"skip_nonfinite": True, "ema_decay": 0.5, "track_norms": True, "cautious_weight_decay": True}
    assert_sharded_matches_single_process(
        cls, [(5, 5)] * 2, get_mesh(), [Shard(0)], max_grad_norm=1, backend=backend, **options
    )


@parametrize_matrix_classes
@pytest.mark.parametrize("dim", [0, 1])
@run_on_two_ranks
def test_sharded_experts_match_single_process(cls, dim):
    shapes = [(3, 5, 4), (3, 5, 4), (1, 5, 4)]
    assert_sharded_matches_single_process(cls, shapes, get_mesh(), [Shard(dim)], stacked=True)


@pytest.mark.parametrize("mesh_shape", [(1, 2), (2, 1)])
@pytest.mark.parametrize("placements", [[Replicate(), Shard(0)], [Shard(0), Shard(1)]], ids=["hybrid", "2d"])
@run_on_two_ranks
def test_two_dimensional_mesh_matches_single_process(mesh_shape, placements):
    assert_sharded_matches_single_process(optim.NorMuon, SHAPES, get_mesh(*mesh_shape), placements)


@parametrize_world_sizes
@run_on_world_size_ranks
def test_each_matrix_is_orthogonalized_whole_by_one_rank(world_size):
    params = make_matrices([(7, 5)] * 6, get_mesh(world_size), [Shard(0)])
    function = linear_algebra.iterate_newton_schulz
    with mock.patch.object(linear_algebra, function.__name__, wraps=function) as spy:
        step_on_seed(optim.Muon(params), params, 0)
    assert [call.args[0].shape for call in spy.call_args_list] == [(6 // world_size, 7, 5)]


@parametrize_matrix_classes
@run_on_two_ranks
def test_gradient_that_only_one_rank_has_does_not_hang(cls):
    params = make_matrices([(6, 6)] * 2, get_mesh(), [Shard(0)])
    initial_shard = params[0].to_local().detach().clone()
    optimizer = cls(params)
    for seed in range(12):
        step_on_seed(optimizer, params, seed, missing_indices=range(2) if dist.get_rank() else [])
    assert params[0].to_local().equal(initial_shard) == (dist.get_rank() == 1)
    assert all(to_full_tensor(param).isfinite().all() for param in params)


@parametrize_world_sizes
@parametrize_matrix_classes
@run_on_world_size_ranks
def test_fsdp2_model_matches_single_process_and_resumes(cls, world_size):
    def create_model_and_optimizer():
        model = shard_model(make_model(torch.float64), get_mesh(world_size))
        return model, cls(model, lr=0.01, max_grad_norm=0.1, **options)

    options = {"max_precondition_dim": 7, "precondition_frequency": 2} if cls is optim.SOAP else {}
    model, optimizer = create_model_and_optimizer()
    train_model(model, optimizer, range(3))
    model_state, optimizer_state = get_state_dict(model, optimizer)
    model, optimizer = create_model_and_optimizer()
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    train_model(model, optimizer, range(3, 6))

    reference_model = make_model(torch.float64)
    reference = cls(reference_model, lr=0.01, max_grad_norm=0.1, norm_group="local", **options)
    train_model(reference_model, reference)
    assert_parameters_close(model, reference_model, 1e-7)
    assert_compiled(optimizer)


@parametrize_matrix_classes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@run_on_two_ranks
def test_ddp_replicas_stay_bit_identical(cls, dtype):
    model = DistributedDataParallel(make_model(dtype), gradient_as_bucket_view=True)
    train_model(model, cls(model, lr=0.01, max_grad_norm=0.1), range(12), split_batch=True)
    replicas = [None, None]
    dist.all_gather_object(replicas, gather_parameters(model))
    assert_bitwise_equal(*replicas)
    assert not replicas[0][0].equal(make_model(dtype)[0].weight)


@pytest.mark.parametrize("use_orig_params", [False, True])
@parametrize_matrix_classes
@run_on_two_ranks
def test_fsdp1_raises(cls, use_orig_params):
    model = FullyShardedDataParallel(
        make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    for params in (model, model.parameters()):
        with pytest.raises(ValueError, match=r"flattened shards.*use FSDP2"):
            cls(params)
