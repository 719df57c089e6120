"""`torch.distributed.checkpoint`: resuming with the same world size, and resharding to another."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.utils._pytree import tree_map_only

from talweg import optim
from tests.helpers import assert_bitwise_equal, parametrize_classes
from tests.integration.training import (
    assert_compiled,
    assert_parameters_close,
    gather_parameters,
    make_model,
    shard_model,
    to_full_tensor,
    train_model,
)
from tests.integration.worker_pool import GLOO_INTERFACE_VARIABLE, run_on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Maps a name to the parameter dtype and the options of AdamW.
CONFIGURATIONS = {
    "default": (torch.float32, {}),
    "clip_skip_ema": (torch.float32, {"max_grad_norm": 0.1, "skip_nonfinite": True, "ema_decay": 0.9}),
    "bfloat16_state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "8bit_state": (torch.float32, {"state_dtype": "8bit"}),
    "bfloat16_weights": (torch.bfloat16, {}),
    "master_weights": (torch.bfloat16, {"master_weights": True, "ema_decay": 0.9}),
}
parametrize_configurations = pytest.mark.parametrize("configuration", CONFIGURATIONS)
parametrize_flattening = pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])


def create_model_and_optimizer(configuration, shard=True):
    dtype, options = CONFIGURATIONS[configuration]
    model = make_model(dtype)
    if shard:
        shard_model(model)
    return model, optim.AdamW(model.parameters(), lr=0.01, **options)


def get_checkpoint(model, optimizer, options=None):
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    return {"model": model_state, "optimizer": optimizer_state}


def set_checkpoint(model, optimizer, checkpoint, options=None):
    set_state_dict(
        model,
        optimizer,
        model_state_dict=checkpoint["model"],
        optim_state_dict=checkpoint["optimizer"],
        options=options,
    )


def save_checkpoint(model, optimizer, directory, options=None):
    dcp.save(get_checkpoint(model, optimizer, options), checkpoint_id=directory)


def load_checkpoint(model, optimizer, directory, options=None):
    checkpoint = get_checkpoint(model, optimizer, options)
    dcp.load(checkpoint, checkpoint_id=directory)
    set_checkpoint(model, optimizer, checkpoint, options)


def gather_state(optimizer):
    """Return the optimizer's state with every DTensor replaced by its full tensor."""
    return tree_map_only(torch.Tensor, to_full_tensor, optimizer.state_dict()["state"])


def assert_resumes_bitwise_identically(create_run, directory, options=None):
    """`create_run()` must return a new sharded model and its optimizer."""
    model, optimizer = create_run()
    train_model(model, optimizer, range(3), split_batch=True)
    save_checkpoint(model, optimizer, directory, options)
    resumed_model, resumed_optimizer = create_run()
    load_checkpoint(resumed_model, resumed_optimizer, directory, options)

    train_model(model, optimizer, range(3, 6), split_batch=True)
    train_model(resumed_model, resumed_optimizer, range(3, 6), split_batch=True)
    assert_bitwise_equal(gather_parameters(resumed_model), gather_parameters(model))
    assert_bitwise_equal(gather_state(resumed_optimizer), gather_state(optimizer))
    assert_compiled(resumed_optimizer)


@parametrize_classes
@run_on_two_ranks
def test_each_class_resumes_bitwise_identically(case, tmp_path):
    def create_run():
        model = shard_model(make_model())
        return model, case.create_optimizer(model.parameters())

    assert_resumes_bitwise_identically(create_run, tmp_path)


@parametrize_flattening
@parametrize_configurations
@run_on_two_ranks
def test_each_configuration_resumes_bitwise_identically(configuration, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    assert_resumes_bitwise_identically(lambda: create_model_and_optimizer(configuration), tmp_path, options)


@parametrize_flattening
@run_on_two_ranks
def test_checkpoint_restores_skipped_step_count(flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = create_model_and_optimizer("clip_skip_ema")

    def inject_nan_gradient():
        model[0].bias.grad.fill_(math.nan)

    train_model(model, optimizer, range(2), split_batch=True, before_step=inject_nan_gradient)
    save_checkpoint(model, optimizer, tmp_path, options)
    resumed_model, resumed_optimizer = create_model_and_optimizer("clip_skip_ema")
    load_checkpoint(resumed_model, resumed_optimizer, tmp_path, options)
    assert resumed_optimizer.skipped_steps == 2


@pytest.mark.parametrize("broadcast", [False, True], ids=["on_every_rank", "from_rank_0"])
@parametrize_configurations
@run_on_two_ranks
def test_full_state_dict_round_trips(configuration, broadcast):
    options = StateDictOptions(full_state_dict=True, cpu_offload=broadcast, broadcast_from_rank0=broadcast)
    model, optimizer = create_model_and_optimizer(configuration)
    resumed_model, resumed_optimizer = create_model_and_optimizer(configuration)
    train_model(model, optimizer, range(3), split_batch=True)

    full_state_dict = get_optimizer_state_dict(model, optimizer, options=options)
    resumed_model.load_state_dict(model.state_dict())
    set_optimizer_state_dict(resumed_model, resumed_optimizer, full_state_dict, options=options)
    assert_bitwise_equal(gather_parameters(resumed_model), gather_parameters(model))
    assert_bitwise_equal(gather_state(resumed_optimizer), gather_state(optimizer))


@run_on_two_ranks
def resume_on_two_ranks(configuration, input_directory, output_directory, steps):
    """Load a checkpoint into a sharded model, train on `steps`, and save a new checkpoint."""
    model, optimizer = create_model_and_optimizer(configuration)
    load_checkpoint(model, optimizer, input_directory)
    train_model(model, optimizer, steps, split_batch=True)
    save_checkpoint(model, optimizer, output_directory)


@pytest.fixture
def single_rank_group(tmp_path, monkeypatch):
    """Initialize a default process group that contains only the pytest process."""
    monkeypatch.setenv(*GLOO_INTERFACE_VARIABLE)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@parametrize_configurations
@pytest.mark.usefixtures("single_rank_group")
def test_resharding_to_two_ranks_and_back_preserves_state(configuration, tmp_path):
    model, optimizer = create_model_and_optimizer(configuration, shard=False)
    train_model(model, optimizer, range(3))
    save_checkpoint(model, optimizer, tmp_path / "one_rank")
    resume_on_two_ranks(configuration, tmp_path / "one_rank", tmp_path / "two_ranks", steps=[])
    resumed_model, resumed_optimizer = create_model_and_optimizer(configuration, shard=False)
    load_checkpoint(resumed_model, resumed_optimizer, tmp_path / "two_ranks")

    assert_bitwise_equal(gather_parameters(resumed_model), gather_parameters(model))
    if configuration == "8bit_state":
        # Resharding moves the quantization block boundaries, which can round a block's smallest values.
        torch.testing.assert_close(
            gather_state(resumed_optimizer), gather_state(optimizer), rtol=0, atol=1e-7
        )
    else:
        assert_bitwise_equal(gather_state(resumed_optimizer), gather_state(optimizer))


@run_on_two_ranks
def test_ema_enabled_on_resume_starts_from_loaded_weights(tmp_path):
    model, optimizer = create_model_and_optimizer("default")
    train_model(model, optimizer, range(3), split_batch=True)
    save_checkpoint(model, optimizer, tmp_path)
    saved_values = gather_parameters(model)

    resumed_model = shard_model(make_model())
    resumed_optimizer = optim.AdamW(resumed_model.parameters(), ema_decay=0.5)
    checkpoint = get_checkpoint(resumed_model, resumed_optimizer)
    dcp.load(checkpoint, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_checkpoint(resumed_model, resumed_optimizer, checkpoint)

    train_model(model, optimizer, [3], split_batch=True)
    train_model(resumed_model, resumed_optimizer, [3], split_batch=True)
    assert_parameters_close(resumed_model, model)
    expected_ema = [(saved + current) / 2 for saved, current in zip(saved_values, gather_parameters(model))]
    with resumed_optimizer.eval_weights():
        torch.testing.assert_close(gather_parameters(resumed_model), expected_ema)


def test_torch_checkpoint_resumes_on_two_ranks_and_then_on_one(tmp_path):
    reference_model = make_model()
    reference = torch.optim.AdamW(reference_model.parameters(), lr=0.01)
    train_model(reference_model, reference, range(3))
    save_checkpoint(reference_model, reference, tmp_path / "one_rank")

    resume_on_two_ranks("default", tmp_path / "one_rank", tmp_path / "two_ranks", steps=range(3, 6))
    model, optimizer = create_model_and_optimizer("default", shard=False)
    load_checkpoint(model, optimizer, tmp_path / "two_ranks")
    train_model(model, optimizer, range(6, 9))

    train_model(reference_model, reference, range(3, 9))
    assert_parameters_close(model, reference_model)
    assert_compiled(optimizer)
