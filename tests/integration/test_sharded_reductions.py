"""Rules with reductions on sharded parameters. The reference is the oracle or talweg in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn import Parameter

from tests.helpers import assert_close_in_float64, clone_parameters, make_parameters
from tests.integration.test_distributed_checkpoint import load_checkpoint, save_checkpoint
from tests.integration.training import (
    assert_compiled,
    assert_parameters_close,
    get_mesh,
    make_model,
    shard_model,
    to_full_tensor,
    train_model,
)
from tests.integration.worker_pool import run_on_three_ranks, run_on_two_ranks
from tests.reduction_oracles import BASIC_ORACLE_CASES, import_oracle

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CASES = [case for case in BASIC_ORACLE_CASES if case.name not in ("ASGD", "AdEMAMix")]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
parametrize_backends = pytest.mark.parametrize("backend", ["llvm", "eager"])

# Each shape with a placement. Sizes of 1 and 2 leave some of three ranks an empty shard.
LAYOUTS = [
    ((7, 5), Shard(0)),
    ((7, 5), Shard(1)),
    ((1, 9), Shard(0)),
    ((9, 1), Shard(1)),
    ((2, 2), Shard(0)),
    ((4, 3), Replicate()),
    ((5,), Shard(0)),
    ((1,), Shard(0)),
    ((), Replicate()),
    ((2, 4, 5), Shard(0)),
    ((2, 4, 5), Shard(1)),
    ((2, 4, 5), Shard(2)),
    ((2, 35, 3, 3), Shard(0)),
]


class ShardedComparison:
    """Steps DTensors and whole copies of them with the same class, on the same gradients."""

    def __init__(self, case, layouts, mesh=None, **options):
        self.mesh = mesh or get_mesh(dist.get_world_size())
        self.reference_params = make_parameters(*(shape for shape, *_ in layouts), dtype=torch.float64)
        self.params = [
            Parameter(distribute_tensor(param.detach(), self.mesh, placements, src_data_rank=None))
            for param, (_, *placements) in zip(clone_parameters(self.reference_params), layouts)
        ]
        self.optimizer = case.create_optimizer(self.params, **options)
        self.reference = case.create_optimizer(self.reference_params, norm_group="local", **options)

    def set_gradients(self, missing_indices=()):
        for index, (param, reference_param) in enumerate(zip(self.params, self.reference_params)):
            gradient = reference_param.detach() + torch.randn_like(reference_param)
            reference_param.grad = gradient
            param.grad = distribute_tensor(gradient.clone(), self.mesh, param.placements, src_data_rank=None)
            if index in missing_indices:
                param.grad = reference_param.grad = None

    def step_and_compare(self, missing_indices=()):
        self.set_gradients(missing_indices)
        self.optimizer.step()
        self.reference.step()
        assert_close_in_float64(list(map(to_full_tensor, self.params)), self.reference_params)


def check_placements_and_missing_gradients(case, backend):
    comparison = ShardedComparison(case, LAYOUTS, backend=backend, track_norms=True)
    for missing_indices in [(0, 3, 6), (), (1, 2, 12), range(len(LAYOUTS)), ()]:
        comparison.step_and_compare(missing_indices)
        assert_close_in_float64(comparison.optimizer.get_norms(), comparison.reference.get_norms())
    assert comparison.optimizer.plan().backends == {backend}


@parametrize_cases
@parametrize_backends
@run_on_two_ranks
def test_every_placement_matches_single_process_on_two_ranks(case, backend):
    check_placements_and_missing_gradients(case, backend)


@parametrize_cases
@run_on_three_ranks
def test_every_placement_matches_single_process_on_three_ranks(case):
    check_placements_and_missing_gradients(case, "llvm")


@parametrize_cases
@pytest.mark.parametrize("mesh_shape", [(1, 2), (2, 1)], ids=str)
@run_on_two_ranks
def test_two_dimensional_mesh_matches_single_process(case, mesh_shape):
    layouts = [
        ((7, 5), Shard(0), Shard(1)),
        ((7, 5), Replicate(), Shard(0)),
        ((7, 5), Shard(0), Shard(0)),
        ((1,), Shard(0), Replicate()),
    ]
    comparison = ShardedComparison(case, layouts, get_mesh(*mesh_shape), backend="eager")
    for _ in range(3):
        comparison.step_and_compare()


@parametrize_cases
def test_fsdp_matches_oracle(case):
    import_oracle(case.name)  # a worker cannot skip the test
    compare_fsdp_with_oracle(case)


@run_on_two_ranks
def compare_fsdp_with_oracle(case):
    model = shard_model(make_model(torch.float64))
    optimizer = case.create_optimizer(model.parameters())
    train_model(model, optimizer, split_batch=True)
    reference_model = make_model(torch.float64)
    train_model(reference_model, case.create_reference(list(reference_model.parameters())))
    assert_parameters_close(model, reference_model, 1e-10)
    assert_compiled(optimizer)


@parametrize_cases
@parametrize_backends
@run_on_two_ranks
def test_gradients_missing_on_one_rank_count_as_zero_there(case, backend):
    comparison = ShardedComparison(case, LAYOUTS, backend=backend, track_norms=True)
    for missing_indices in [range(len(LAYOUTS)), (0, 6), ()]:
        comparison.set_gradients()
        expected_norm = comparison.reference_params[0].grad[: 4 if missing_indices else 7].norm().item()
        skipped = [comparison.params[index] for index in missing_indices if dist.get_rank() == 1]
        for param in skipped:
            param.grad = None
        expected = [param.to_local().clone() for param in skipped]
        comparison.optimizer.step()

        assert_close_in_float64([param.to_local() for param in skipped], expected)
        assert all(to_full_tensor(param).isfinite().all() for param in comparison.params)
        if dist.get_rank() == 0:
            assert comparison.optimizer.get_norms()[0].gradient == pytest.approx(expected_norm)


@parametrize_cases
@run_on_two_ranks
def test_collective_count_does_not_grow_with_tensor_count(case):
    def count_collectives(layer_count):
        shapes = [shape for index in range(layer_count) for shape in ((3 + index, 9), (3 + index,))]
        comparison = ShardedComparison(case, [(shape, Shard(0)) for shape in shapes])
        comparison.step_and_compare()
        group = comparison.mesh.get_group()
        first_sequence_number = group._get_sequence_number_for_group()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            comparison.optimizer.step()
        assert group._get_sequence_number_for_group() - first_sequence_number == all_reduce.call_count
        return all_reduce.call_count

    assert 0 < count_collectives(12) == count_collectives(1) <= 4


def train_and_save(case, directory):
    model = shard_model(make_model(torch.float64), get_mesh(dist.get_world_size()))
    optimizer = case.create_optimizer(model.parameters())
    save_checkpoint(train_model(model, optimizer, range(3)), optimizer, directory)


def check_resumed_training(case, directory, model):
    optimizer = case.create_optimizer(model.parameters())
    load_checkpoint(model, optimizer, directory)
    train_model(model, optimizer, range(3, 6))
    reference_model = make_model(torch.float64)
    train_model(reference_model, case.create_reference(list(reference_model.parameters())))
    assert_parameters_close(model, reference_model, 1e-10)


@run_on_two_ranks
def save_on_two_ranks(case, directory):
    train_and_save(case, directory)


@run_on_three_ranks
def resume_on_three_ranks(case, directory):
    check_resumed_training(case, directory, shard_model(make_model(torch.float64), get_mesh(3)))


@pytest.mark.cpu
@parametrize_cases
def test_checkpoint_of_two_ranks_resumes_on_three_and_on_one(case, tmp_path):
    import_oracle(case.name)  # a worker cannot skip the test
    save_on_two_ranks(case, tmp_path)
    resume_on_three_ranks(case, tmp_path)
    check_resumed_training(case, tmp_path, make_model(torch.float64))
