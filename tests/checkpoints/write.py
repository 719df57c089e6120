"""Writes NAME.pt, a fixture that every later version must load: python -m tests.checkpoints.write NAME"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

from talweg import optim
from tests.helpers import make_parameters, run_steps
from tests.oracles import CLASSES

ALL_OPTIONS = {"ema_decay": 0.9, "max_grad_norm": 1.0, "skip_nonfinite": True}
NEWER_CLASSES = [
    "Adafactor", "ASGD", "SparseAdam", "LAMB", "StableAdamW", "Prodigy", "AdEMAMix",
    "Muon", "NorMuon", "SOAP",
]  # fmt: skip
CONFIGURATIONS = [
    *((class_name, torch.float32, {}) for class_name in [*CLASSES, "Lion", "ScheduleFreeAdamW"]),
    ("SGD", torch.bfloat16, {"momentum": 0.9, "lr_inside": True}),
    ("RMSprop", torch.float16, {"centered": True, "momentum": 0.5}),
    ("NAdam", torch.float64, {"form": "ruder"}),
    ("Adam", torch.complex64, {"amsgrad": True}),
    ("AdamW", torch.float32, {"state_dtype": torch.bfloat16, **ALL_OPTIONS}),
    ("AdamW", torch.float32, {"state_dtype": "8bit"}),
    ("AdamW", torch.bfloat16, {"state_dtype": "8bit", "master_weights": True}),
    *((class_name, torch.float32, {}) for class_name in NEWER_CLASSES),
    ("AdamW", torch.float32, {"ema_decay": 0.9, "ema_warmup": True}),
]
# These receive a module with buffers, and are saved in eval mode.
MODULE_CONFIGURATIONS = [
    ("Muon", {"ema_decay": 0.9, "ema_warmup": True}),
    ("ScheduleFreeAdamW", {}),
]


def create_record(class_name, dtype, options):
    """Return the state dict and the weights after three steps, and the gradients and result of a fourth."""
    params = make_parameters((5, 14), dtype=dtype)
    optimizer = run_steps(getattr(optim, class_name)(params, lr=0.1, **options), 3)
    state_dict = copy.deepcopy(optimizer.state_dict())
    weights = [param.detach().clone() for param in params]
    run_steps(optimizer, 1, seed=1)
    return {
        "class": class_name,
        "options": options,
        "saved": state_dict,
        "weights": weights,
        "gradients": [param.grad for param in params],
        "next": [param.data for param in params],
    }


def make_model():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 2))


def train_model(model, optimizer, step_count):
    for _ in range(step_count):
        model(torch.arange(32.0).view(8, 4).square().sin() + model[1].num_batches_tracked)
        run_steps(optimizer, 1, seed=int(model[1].num_batches_tracked))


def create_module_record(class_name, options):
    """Return both state dicts in eval mode after three steps, and the model in both modes after a fourth."""
    model = make_model()
    optimizer = getattr(optim, class_name)(model, lr=0.1, **options)
    train_model(model, optimizer, 3)
    optimizer.eval()
    record = copy.deepcopy({"saved": optimizer.state_dict(), "model": model.state_dict()})
    optimizer.train()
    train_model(model, optimizer, 1)
    return record | {
        "class": class_name,
        "options": options,
        "next": model.state_dict(),
        "next_eval": optimizer.eval_state_dict(),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    output_path = Path(__file__).with_name(f"{sys.argv[1]}.pt")
    records = [create_record(*configuration) for configuration in CONFIGURATIONS]
    records += [create_module_record(*configuration) for configuration in MODULE_CONFIGURATIONS]
    with output_path.open("xb") as file:  # Fails instead of overwriting a released fixture.
        torch.save(records, file)
