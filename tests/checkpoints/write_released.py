"""Writes pickled optimizers and a distributed checkpoint, which every later version must load.

Run `python -m tests.checkpoints.write_released NAME` to create the directory NAME. It uses only public names,
so it also runs with an earlier release on `PYTHONPATH`.
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from talweg import optim

ALL_OPTIONS = {"ema_decay": 0.9, "max_grad_norm": 1.0, "skip_nonfinite": True}

# Each maps a name to a function from parameters to an optimizer.
DISTRIBUTED_OPTIMIZERS = {
    "all options": lambda params: optim.AdamW(params, lr=0.1, **ALL_OPTIONS),
    "8bit": lambda params: optim.Adam(params, lr=0.1, state_dtype="8bit"),
    "schedule-free": lambda params: optim.ScheduleFreeAdamW(params, lr=0.1),
    "schedule-free in eval mode": lambda params: optim.ScheduleFreeAdamW(params, lr=0.1),
    "Adafactor": optim.Adafactor,
    "ASGD": optim.ASGD,
}
PICKLED_OPTIMIZERS = DISTRIBUTED_OPTIMIZERS | {
    "SGD": lambda params: optim.SGD(params, lr=0.1, momentum=0.9),
    "NAG": optim.NAG,
    "Lion": optim.Lion,
    "from_rule": optim.from_rule("adam"),
    "SparseAdam": optim.SparseAdam,
    "Muon": optim.Muon,
}


def make_model():
    torch.manual_seed(0)
    return nn.Linear(14, 5, bias=False)


def take_step(name, optimizer, step_index):
    """Step on a gradient that depends only on `step_index`, and return the weight."""
    (weight,) = optimizer.param_groups[0]["params"]
    gradient = (torch.arange(70.0).view(5, 14) + step_index).square().sin()
    weight.grad = gradient.to_sparse(1) if name == "SparseAdam" else gradient
    if name.endswith("in eval mode"):
        optimizer.train()
    optimizer.step()
    optimizer.zero_grad()
    return weight.detach()


def create_stepped_optimizer(name, model):
    optimizer = PICKLED_OPTIMIZERS[name](model.parameters())
    for step_index in range(3):
        take_step(name, optimizer, step_index)
    if name.endswith("in eval mode"):
        optimizer.eval()
    return optimizer


def get_checkpoint_state(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def write_fixtures(output_directory):
    """Save each optimizer after three steps, and the weight after a fourth."""
    output_directory.mkdir()  # Fails instead of overwriting a released fixture.
    records = {}
    for name in PICKLED_OPTIMIZERS:
        optimizer = create_stepped_optimizer(name, make_model())
        records[name] = {"pickle": pickle.dumps(optimizer), "next": take_step(name, optimizer, 3)}
    torch.save(records, output_directory / "pickles.pt")

    checkpoint = {}
    for name in DISTRIBUTED_OPTIMIZERS:
        model = make_model()
        checkpoint[name] = get_checkpoint_state(model, create_stepped_optimizer(name, model))
    dcp.save(checkpoint, checkpoint_id=output_directory / "distributed")


if __name__ == "__main__":
    write_fixtures(Path("tests/checkpoints", sys.argv[1]))  # relative, because the checkpoint records it
