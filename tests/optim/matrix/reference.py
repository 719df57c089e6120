"""The formulas of Muon and NorMuon in float64, computed by SVD, and helpers to compare updates."""

import pytest
import torch
from torch import nn

from talweg import optim

TORCH_COEFFICIENTS = [(3.4445, -4.775, 2.0315)] * 5
POLAR_EXPRESS = [
    (8.156555, -22.483293, 15.878770),
    (4.042930, -2.808917, 0.500018),
    (3.891668, -2.772484, 0.506065),
    (3.285754, -2.368129, 0.464490),
    (2.346541, -1.709783, 0.423236),
]

CLASSES = [optim.Muon, optim.NorMuon, optim.SOAP]
parametrize_matrix_classes = pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)


def orthogonalize_by_svd(matrices, coefficients=TORCH_COEFFICIENTS):
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True) / (1.02 if coefficients is POLAR_EXPRESS else 1)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return left * values.unsqueeze(-2) @ right


def run_muon_formula(weight, gradients, lr, scale, coefficients, nesterov=True, beta2=None):
    """Return the weight after Muon's steps with default momentum and decay, or NorMuon's given `beta2`."""
    weight = weight.detach().double()
    momentum = row_variance = 0
    for gradient in gradients:
        momentum = 0.95 * momentum + 0.05 * gradient.double()
        direction = 0.95 * momentum + 0.05 * gradient.double() if nesterov else momentum
        update = orthogonalize_by_svd(direction, coefficients)
        if beta2 is not None:
            row_variance = beta2 * row_variance + (1 - beta2) * update.square().mean(-1, keepdim=True)
            scaled = update / (row_variance.sqrt() + 1e-10)
            update = (
                scaled * update.norm(dim=(-2, -1), keepdim=True) / scaled.norm(dim=(-2, -1), keepdim=True)
            )
        weight = (1 - lr * 0.1) * weight - lr * scale * update
    return weight


def apply_gradients(create_optimizer, weight, gradients):
    """Return a copy of `weight` after one step of `create_optimizer([copy])` per gradient."""
    param = nn.Parameter(weight.detach().clone())
    optimizer = create_optimizer([param])
    for gradient in gradients:
        param.grad = gradient.to(param.dtype, copy=True)
        optimizer.step()
    return param.detach()


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def get_iteration_tolerance(tensor):
    """Return the relative error of a float32 tensor's update. On a GPU the iteration runs in float16."""
    return 2e-2 if tensor.is_cuda else 1e-4


def make_language_model(dtype=torch.float64):
    """Return a model with an embedding, two square hidden matrices, vectors and a head."""
    torch.manual_seed(0)
    layers = [
        nn.Embedding(11, 8),
        nn.Linear(8, 8),
        nn.Tanh(),
        nn.Linear(8, 8),
        nn.LayerNorm(8),
        nn.Linear(8, 11),
    ]
    return nn.Sequential(*layers).to(dtype)


def set_gradients(params, seed):
    """Assign random gradients that depend only on `seed` and the order of `params`."""
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator, device="cpu").to(param)


def run_model_steps(model, optimizer, seeds=range(4), before_step=None):
    """Take one step per seed, and return the parameters of `model`."""
    for seed in seeds:
        set_gradients(model.parameters(), seed)
        if before_step:
            before_step()
        optimizer.step()
    return [param.detach() for param in model.parameters()]
