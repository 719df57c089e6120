"""Evaluation weights under FSDP2, ZeRO, DDP and distributed checkpoints."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer

from talweg import optim
from tests.helpers import assert_bitwise_equal
from tests.integration.training import (
    assert_parameters_close,
    compute_loss,
    gather_parameters,
    make_model,
    shard_model,
    to_full_tensor,
    train_model,
)
from tests.integration.worker_pool import run_on_two_ranks

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore:the evaluation weights were used with BatchNorm"),
]

OPTIMIZERS = {
    "ema": (optim.AdamW, {"lr": 0.05, "ema_decay": 0.8}),
    "reports": (optim.NAG, {"lr": 0.05}),
    "schedule-free": (optim.ScheduleFreeAdamW, {"lr": 0.05}),
    "schedule-free with ema": (optim.ScheduleFreeAdamW, {"lr": 0.05, "ema_decay": 0.8, "ema_warmup": True}),
}
parametrize_optimizers = pytest.mark.parametrize("name", OPTIMIZERS)


def create_optimizer(name, params):
    optimizer_class, options = OPTIMIZERS[name]
    return optimizer_class(params, **options)


def make_model_with_buffers():
    return make_model().insert(1, nn.BatchNorm1d(33, affine=False))


def gather_state(state_dict):
    return {key: to_full_tensor(value) for key, value in state_dict.items()}


def get_checkpoint_state(model, optimizer, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options)))


def save_checkpoint(model, optimizer, directory, options=None):
    dcp.save(get_checkpoint_state(model, optimizer, options), checkpoint_id=directory)


def load_checkpoint(model, optimizer, directory, options=None, planner=None):
    state = get_checkpoint_state(model, optimizer, options)
    dcp.load(state, checkpoint_id=directory, planner=planner)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )


def compute_losses_around_evaluation(model, optimizer, local_optimizer, use_eval_mode):
    """Return the loss with the training weights, the evaluation weights, and the training weights again."""
    train_model(model, optimizer, range(4))
    with torch.no_grad():
        losses = [compute_loss(model, 9)]
        if use_eval_mode:
            local_optimizer.eval()
            losses.append(compute_loss(model, 9))
            local_optimizer.train()
        else:
            with local_optimizer.eval_weights():
                losses.append(compute_loss(model, 9))
        losses.append(compute_loss(model, 9))
    train_model(model, optimizer, [4])
    return losses


@parametrize_optimizers
@pytest.mark.parametrize("use_eval_mode", [False, True], ids=["eval_weights", "eval"])
@pytest.mark.parametrize("wrapper", ["fsdp2", "zero"])
@run_on_two_ranks
def test_sharded_evaluation_matches_one_process(wrapper, use_eval_mode, name):
    reference_model = make_model()
    reference = create_optimizer(name, reference_model.parameters())
    expected = compute_losses_around_evaluation(reference_model, reference, reference, use_eval_mode)
    if wrapper == "fsdp2":
        model = shard_model(make_model())
        optimizer = local_optimizer = create_optimizer(name, model.parameters())
    else:
        model = make_model()
        optimizer_class, options = OPTIMIZERS[name]
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class, **options)
        local_optimizer = optimizer.optim
    actual = compute_losses_around_evaluation(model, optimizer, local_optimizer, use_eval_mode)
    torch.testing.assert_close(actual, expected)
    assert abs(expected[1] - expected[0]) > 1e-3
    assert_parameters_close(model, reference_model)


@pytest.mark.parametrize("name", ["ema", "schedule-free"])
@run_on_two_ranks
def test_zero_checkpoint_from_eval_mode_resumes_exactly(name):
    optimizer_class, options = OPTIMIZERS[name]
    models = [make_model_with_buffers() for _ in range(2)]
    source, resumed = (
        ZeroRedundancyOptimizer(model.parameters(), optimizer_class, module=model, **options)
        for model in models
    )
    train_model(models[0], source, range(4))
    source.optim.eval()
    for rank in range(2):
        source.consolidate_state_dict(to=rank)
        if rank == source.rank:
            saved = copy.deepcopy(source.state_dict())
    assert saved["param_groups"][0]["module"] is None
    models[1].load_state_dict(models[0].state_dict())
    resumed.load_state_dict(saved)
    reference_model = make_model_with_buffers()
    reference = create_optimizer(name, reference_model)
    train_model(reference_model, reference, range(6))
    for model, optimizer in zip(models, (source, resumed)):
        optimizer.optim.train()
        train_model(model, optimizer, range(4, 6))
        assert_bitwise_equal(model.state_dict(), reference_model.state_dict())
        assert_bitwise_equal(optimizer.optim.eval_state_dict(), reference.eval_state_dict())


@run_on_two_ranks
def test_zero_checkpoint_keeps_the_skipped_step_count():
    model = make_model()
    options = {"skip_nonfinite": True, "norm_group": torch.distributed.group.WORLD}
    source, resumed = (ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, **options) for _ in range(2))
    train_model(model, source, range(2), before_step=lambda: model[0].bias.grad.fill_(torch.nan))
    for rank in range(2):
        source.consolidate_state_dict(to=rank)
        if rank == source.rank:
            saved = copy.deepcopy(source.state_dict())
    resumed.load_state_dict(saved)
    assert resumed.optim.skipped_steps == 2


@run_on_two_ranks
def test_ddp_module_needs_no_norm_group():
    model = nn.parallel.DistributedDataParallel(make_model())
    reference_model = make_model()
    optimizer = optim.AdamW(model, max_grad_norm=0.1)
    reference = optim.AdamW(reference_model, max_grad_norm=0.1, norm_group="local")
    train_model(model, optimizer, split_batch=True)
    train_model(reference_model, reference)
    assert optimizer.grad_norm == pytest.approx(reference.grad_norm, rel=1e-5)


def assert_checkpoint_resumes_exactly(name, create_model, mode, directory, options):
    reference_model = create_model()
    reference = create_optimizer(name, reference_model)
    train_model(reference_model, reference, range(6))
    model = create_model()
    optimizer = create_optimizer(name, model)
    train_model(model, optimizer, range(4))
    getattr(optimizer, mode)()
    save_checkpoint(model, optimizer, directory, options)

    model = create_model()
    optimizer = create_optimizer(name, model)
    load_checkpoint(model, optimizer, directory, options)
    optimizer.train()
    train_model(model, optimizer, range(4, 6))
    assert_bitwise_equal(gather_state(model.state_dict()), gather_state(reference_model.state_dict()))
    assert_bitwise_equal(gather_state(optimizer.eval_state_dict()), gather_state(reference.eval_state_dict()))


@parametrize_optimizers
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flat"])
@run_on_two_ranks
def test_sharded_checkpoint_from_either_mode_resumes_exactly(flatten, mode, name, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    assert_checkpoint_resumes_exactly(
        name, lambda: shard_model(make_model_with_buffers()), mode, tmp_path, options
    )


@pytest.mark.parametrize("name", ["ema", "schedule-free"])
@pytest.mark.parametrize("broadcast", [False, True], ids=["on every rank", "from rank 0"])
@run_on_two_ranks
def test_full_state_dict_from_eval_mode_resumes_exactly(broadcast, name):
    options = StateDictOptions(full_state_dict=True, cpu_offload=broadcast, broadcast_from_rank0=broadcast)
    model, resumed_model = (shard_model(make_model_with_buffers()) for _ in range(2))
    optimizer = create_optimizer(name, model)
    expected = gather_state(train_model(model, optimizer).state_dict())
    optimizer.eval()
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    resumed_optimizer = create_optimizer(name, resumed_model)
    set_model_state_dict(resumed_model, model_state, options=options)
    set_optimizer_state_dict(resumed_model, resumed_optimizer, optimizer_state, options=options)
    resumed_optimizer.train()
    assert_bitwise_equal(gather_state(resumed_model.state_dict()), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_single_process_checkpoint_from_eval_mode_resumes_exactly(dtype, tmp_path):
    assert_checkpoint_resumes_exactly(
        "schedule-free with ema", lambda: make_model_with_buffers().to(dtype), "eval", tmp_path, None
    )


@pytest.mark.parametrize("optimizer_class", [optim.ScheduleFreeAdamW, optim.NAG])
def test_eval_mode_checkpoint_resumes_without_ema_decay(optimizer_class, tmp_path):
    model = make_model()
    optimizer = optimizer_class(model, lr=0.05, ema_decay=0.8)
    expected = gather_parameters(train_model(model, optimizer))
    optimizer.eval()
    save_checkpoint(model, optimizer, tmp_path)
    resumed_model = make_model()
    resumed_optimizer = optimizer_class(resumed_model)
    load_checkpoint(resumed_model, resumed_optimizer, tmp_path)
    resumed_optimizer.train()
    assert_bitwise_equal(gather_parameters(resumed_model), expected)


def test_eval_mode_checkpoint_that_cannot_be_exact_raises(tmp_path):
    model = make_model(torch.bfloat16)
    optimizer = create_optimizer("reports", model)
    train_model(model, optimizer)
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\) before saving"):
        get_state_dict(model, optimizer)


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@pytest.mark.parametrize("name", [*OPTIMIZERS, "without weight_decay"])
@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flat"])
def test_eval_mode_checkpoint_loads_into_a_stepped_optimizer_only_in_eval_mode(flatten, name, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model = make_model_with_buffers()
    optimizer = create_optimizer(name, model) if name in OPTIMIZERS else optim.Rprop(model, ema_decay=0.8)
    expected = copy.deepcopy(train_model(model, optimizer).state_dict())
    expected_groups = optimizer.state_dict()["param_groups"]
    optimizer.eval()
    save_checkpoint(model, optimizer, tmp_path, options)
    optimizer.train()
    train_model(model, optimizer)
    with pytest.raises(RuntimeError, match=r"new optimizer, or call optimizer\.eval\(\)"):
        load_checkpoint(model, optimizer, tmp_path, options)

    optimizer.train()
    optimizer.eval()
    load_checkpoint(model, optimizer, tmp_path, options)
    optimizer.train()
    assert_bitwise_equal(model.state_dict(), expected)
    assert optimizer.state_dict()["param_groups"] == expected_groups


@pytest.mark.parametrize("name", ["ema", "schedule-free"])
def test_train_mode_checkpoint_loads_into_an_optimizer_in_eval_mode(name, tmp_path):
    model = make_model()
    optimizer = create_optimizer(name, model)
    expected = gather_parameters(train_model(model, optimizer))
    save_checkpoint(model, optimizer, tmp_path)
    train_model(model, optimizer)
    optimizer.eval()
    load_checkpoint(model, optimizer, tmp_path)
    optimizer.train()
    assert_bitwise_equal(gather_parameters(model), expected)


def test_eval_mode_checkpoint_raises_if_the_tensor_with_the_training_weights_is_not_loaded(tmp_path):
    model = make_model()
    optimizer = create_optimizer("ema", model)
    train_model(model, optimizer)
    optimizer.eval()
    save_checkpoint(model, optimizer, tmp_path)
    with pytest.raises(RuntimeError, match="use the ema_decay"):
        load_checkpoint(model, optim.AdamW(model), tmp_path)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        *OPTIMIZERS.values(),
        (optim.Adagrad, {"lr_decay": 0.5, "initial_accumulator_value": 0.1}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        (optim.Rprop, {}),
        (optim.NAdam, {"lr": torch.tensor(0.05)}),
    ],
)
def test_get_state_dict_does_not_affect_training(optimizer_class, options):
    results = []
    for calls_get_state_dict in (True, False):
        model = make_model_with_buffers()
        pretrained_state = {key: value + 1 for key, value in model.state_dict().items()}
        optimizer = optimizer_class(model, **options)
        if calls_get_state_dict:
            _, optimizer_state = get_state_dict(model, optimizer)
            assert len(optimizer_state["state"]) == len(list(model.parameters()))
        model.load_state_dict(pretrained_state)
        assert_bitwise_equal(optimizer.eval_state_dict(), model.state_dict())
        train_model(model, optimizer, range(3))
        results.append((model.state_dict(), optimizer.eval_state_dict()))
    assert_bitwise_equal(*results)


def test_step_with_zero_lr_and_zero_gradients_is_a_real_step():
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = torch.zeros(2)
    optimizer = optim.Adam([parameter], lr=0.0)
    optimizer.step()
    assert optimizer.state[parameter]["step"] == 1


def test_ema_that_the_checkpoint_lacks_starts_from_the_loaded_model(tmp_path):
    model = make_model_with_buffers()
    optimizer = optim.AdamW(model, lr=0.05)
    save_checkpoint(train_model(model, optimizer), optimizer, tmp_path)
    resumed_model = make_model_with_buffers()
    resumed_optimizer = create_optimizer("ema", resumed_model)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    load_checkpoint(resumed_model, resumed_optimizer, tmp_path, planner=planner)
    assert_bitwise_equal(resumed_optimizer.eval_state_dict(), model.state_dict())


def test_8bit_state_resumes_from_a_flattened_single_process_checkpoint(tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    models = [make_model(), make_model()]
    source, resumed = (optim.AdamW(model, lr=0.05, state_dtype="8bit") for model in models)
    save_checkpoint(train_model(models[0], source, range(3)), source, tmp_path, options)
    load_checkpoint(models[1], resumed, tmp_path, options)
    train_model(models[0], source, range(3, 6))
    train_model(models[1], resumed, range(3, 6))
    assert_bitwise_equal(*map(gather_parameters, models))
