"""Pickles and distributed checkpoints of earlier releases. See `tests/checkpoints/write_released.py`."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import set_state_dict

from tests.checkpoints.write_released import (
    DISTRIBUTED_OPTIMIZERS,
    PICKLED_OPTIMIZERS,
    get_checkpoint_state,
    make_model,
    take_step,
)

CHECKPOINT_DIRECTORY = Path(__file__).parents[1] / "checkpoints"
FIXTURE_DIRECTORIES = sorted(path.parent for path in CHECKPOINT_DIRECTORY.glob("*/pickles.pt"))

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


parametrize_directories = pytest.mark.parametrize(
    "directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name
)


def load_records(directory):
    return torch.load(directory / "pickles.pt", weights_only=True)


@parametrize_directories
@pytest.mark.parametrize("name", PICKLED_OPTIMIZERS)
def test_pickled_optimizer_resumes(name, directory):
    records = load_records(directory)
    optimizer = pickle.loads(records[name]["pickle"])
    torch.testing.assert_close(take_step(name, optimizer, 3), records[name]["next"])


@pytest.mark.parametrize("name", ["Adafactor", "ASGD", "SparseAdam", "Muon"])
def test_state_of_a_class_that_was_forwarded_to_torch_loads(name):
    records = load_records(CHECKPOINT_DIRECTORY / "format-1")
    torch_optimizer = pickle.loads(records[name]["pickle"])
    assert type(torch_optimizer) is getattr(torch.optim, name)
    (weight,) = torch_optimizer.param_groups[0]["params"]
    initial_weight = weight.detach().clone()
    optimizer = PICKLED_OPTIMIZERS[name]([weight])
    optimizer.load_state_dict(torch_optimizer.state_dict())
    expected_update = records[name]["next"] - initial_weight
    error = take_step(name, optimizer, 3) - records[name]["next"]
    relative_tolerance = 0.1 if name == "Muon" else 1e-4  # torch's Muon orthogonalizes in bfloat16
    assert error.norm() < relative_tolerance * expected_update.norm()


@parametrize_directories
@pytest.mark.parametrize("name", DISTRIBUTED_OPTIMIZERS)
def test_distributed_checkpoint_resumes(name, directory):
    records = load_records(directory)
    model = make_model()
    nn.init.zeros_(model.weight)
    optimizer = DISTRIBUTED_OPTIMIZERS[name](model.parameters())
    checkpoint = {name: get_checkpoint_state(model, optimizer)}
    dcp.load(checkpoint, checkpoint_id=directory / "distributed")
    state = checkpoint[name]
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(take_step(name, optimizer, 3), records[name]["next"])
