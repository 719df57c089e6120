"""DDP and ZeroRedundancyOptimizer on two ranks. The reference trains on the full batch in one process."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel

from talweg import optim
from tests.helpers import assert_bitwise_equal, get_parameters, save_and_load
from tests.integration.training import (
    assert_compiled,
    assert_parameters_close,
    compute_loss,
    gather_parameters,
    make_model,
    train_clipped_reference,
    train_model,
)
from tests.integration.worker_pool import run_on_two_ranks

parametrize_bucket_views = pytest.mark.parametrize(
    "use_bucket_views", [False, True], ids=["copies", "bucket_views"]
)


def gather_from_ranks(value):
    """Return the list of every rank's `value`."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def create_zero_optimizer(model, **options):
    return ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, lr=0.01, eps=0.01, **options)


@parametrize_bucket_views
@run_on_two_ranks
def test_ddp_with_clipping_matches_single_process(use_bucket_views):
    model = DistributedDataParallel(make_model(), gradient_as_bucket_view=use_bucket_views)
    optimizer = optim.AdamW(model.parameters(), lr=0.01, eps=0.01, max_grad_norm=0.1, norm_group="local")
    train_model(model, optimizer, split_batch=True)
    reference_model, expected_norm = train_clipped_reference(0.1, lr=0.01, eps=0.01)
    assert_parameters_close(model, reference_model)
    assert optimizer.grad_norm == pytest.approx(expected_norm, rel=1e-5)
    assert_compiled(optimizer)


@pytest.mark.parametrize("state_dtype", [None, "8bit"])
@run_on_two_ranks
def test_bfloat16_replicas_stay_bitwise_identical(state_dtype):
    model = DistributedDataParallel(make_model(torch.bfloat16), gradient_as_bucket_view=True)
    initial_values = gather_parameters(model)
    optimizer = optim.AdamW(
        model.parameters(), state_dtype=state_dtype, max_grad_norm=0.1, norm_group="local"
    )
    torch.manual_seed(dist.get_rank())  # Stochastic rounding must not depend on the global generator.
    train_model(model, optimizer, range(20), split_batch=True)

    rank_0_values, rank_1_values = gather_from_ranks(gather_parameters(model))
    assert_bitwise_equal(rank_0_values, rank_1_values)
    assert not any(map(torch.equal, gather_parameters(model), initial_values))
    assert_compiled(optimizer)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
@run_on_two_ranks
def test_global_norm_of_non_dtensors_requires_norm_group(options):
    model = make_model()
    for optimizer in (optim.AdamW(model.parameters(), **options), create_zero_optimizer(model, **options)):
        with pytest.raises(ValueError, match=r'2 processes.*norm_group="local".*DDP.*process group.*ZeRO'):
            train_model(model, optimizer)
        assert_bitwise_equal(gather_parameters(model), gather_parameters(make_model()))


@pytest.mark.parametrize("norm_group", ["world", 0, True])
def test_invalid_norm_group_raises(norm_group):
    with pytest.raises(ValueError, match='"local" or a process group'):
        optim.AdamW(make_model().parameters(), norm_group=norm_group)


@run_on_two_ranks
def test_backward_step_under_ddp_raises_and_changes_nothing():
    model = DistributedDataParallel(make_model())
    optimizer = optim.AdamW(model.parameters())
    with pytest.raises(RuntimeError, match="several processes"):
        optimizer.backward_step(compute_loss(model, 0, split_batch=True))
    assert not optimizer.state
    assert all(param.grad is None for param in model.parameters())
    assert_bitwise_equal(gather_parameters(model), gather_parameters(make_model()))


@parametrize_bucket_views
@run_on_two_ranks
def test_zero_with_clipping_matches_single_process(use_bucket_views):
    model = DistributedDataParallel(make_model(), gradient_as_bucket_view=use_bucket_views)
    optimizer = create_zero_optimizer(
        model, parameters_as_bucket_view=use_bucket_views, max_grad_norm=0.1, norm_group=dist.group.WORLD
    )
    train_model(model, optimizer, split_batch=True)
    reference_model, expected_norm = train_clipped_reference(0.1, lr=0.01, eps=0.01)
    assert_parameters_close(model, reference_model)
    assert optimizer.optim.grad_norm == pytest.approx(expected_norm, rel=1e-5)
    assert_compiled(optimizer.optim)


@run_on_two_ranks
def test_zero_with_lr_scheduler_matches_single_process():
    def train_with_scheduler(model, optimizer, split_batch):
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)
        for step in range(6):
            train_model(model, optimizer, [step], split_batch)
            scheduler.step()

    model = DistributedDataParallel(make_model())
    optimizer = create_zero_optimizer(model)
    train_with_scheduler(model, optimizer, split_batch=True)

    reference_model = make_model()
    reference = torch.optim.AdamW(reference_model.parameters(), lr=0.01, eps=0.01)
    train_with_scheduler(reference_model, reference, split_batch=False)
    assert_parameters_close(model, reference_model)
    assert_compiled(optimizer.optim)


@run_on_two_ranks
def test_zero_skips_nonfinite_step_on_rank_without_parameters():
    param = Parameter(torch.zeros(4))
    optimizer = ZeroRedundancyOptimizer(
        [param], optim.SGD, lr=1.0, skip_nonfinite=True, norm_group=dist.group.WORLD
    )
    for gradient_value in (math.nan, 1.0):
        param.grad = torch.full((4,), gradient_value)
        optimizer.step()

    local_optimizer = optimizer.optim
    assert gather_from_ranks(len(get_parameters(local_optimizer))) == [1, 0]
    assert local_optimizer.skipped_steps == 1
    assert local_optimizer.grad_norm == 2
    assert_bitwise_equal(param.detach(), -torch.ones(4))
    optimizer.consolidate_state_dict()  # Must not raise on the rank without parameters.


@pytest.mark.parametrize("add_param_group", [False, True])
@pytest.mark.parametrize("options", [{}, {"state_dtype": "8bit", "ema_decay": 0.9}], ids=str)
@run_on_two_ranks
def test_zero_resumes_bitwise_identically(options, add_param_group):
    def create_model_and_optimizer():
        model = DistributedDataParallel(make_model())
        initial_layers = model.module[:4] if add_param_group else model
        optimizer = create_zero_optimizer(
            initial_layers, max_grad_norm=0.1, norm_group=dist.group.WORLD, **options
        )
        if add_param_group:
            optimizer.add_param_group({"params": model.module[4].parameters()})
        return model, optimizer

    model, optimizer = create_model_and_optimizer()
    resumed_model, resumed_optimizer = create_model_and_optimizer()
    train_model(model, optimizer, range(3), split_batch=True)

    optimizer.consolidate_state_dict()  # Collects the state on rank 0 only.
    local_checkpoint = save_and_load(optimizer.state_dict()) if dist.get_rank() == 0 else None
    checkpoint = gather_from_ranks(local_checkpoint)[0]
    resumed_model.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(checkpoint)

    train_model(model, optimizer, range(3, 6), split_batch=True)
    train_model(resumed_model, resumed_optimizer, range(3, 6), split_batch=True)
    assert_bitwise_equal(gather_parameters(resumed_model), gather_parameters(model))
    assert_compiled(resumed_optimizer.optim)
