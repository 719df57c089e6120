"""A small deterministic regression problem, and helpers to train, shard and compare its model."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

DEFAULT_TOLERANCE = 2e-6

# Autocast can round two nearly equal weights to different bfloat16 values. For scale, training moves
# a weight by about 1e-2 in total.
AUTOCAST_TOLERANCE = 1e-4


def make_model(dtype=torch.float32):
    """Return an MLP with the same initial weights on every call.

    On two ranks its layers shard unevenly, and rank 1's shard of the last layer is empty.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 7), nn.Tanh(), nn.Linear(7, 1))
    return model.to(dtype)


def make_batch(step):
    """Return the inputs and targets of `step`, which are the same on every rank."""
    inputs = torch.randn(8, 5, generator=torch.Generator().manual_seed(step))
    targets = inputs[:, :1] * inputs[:, 1:2] + 1
    return inputs, targets


def compute_loss(model, step, split_batch=False):
    """Return the loss on the batch of `step`, or on this rank's half of it if `split_batch` is true."""
    dtype = next(model.parameters()).dtype
    inputs, targets = make_batch(step)
    if split_batch:
        inputs = inputs.chunk(2)[dist.get_rank()]
        targets = targets.chunk(2)[dist.get_rank()]
    predictions = model(inputs.to(dtype))
    return nn.functional.mse_loss(predictions.to(dtype), targets.to(dtype))


def train_model(model, optimizer, steps=range(6), split_batch=False, before_step=None):
    """Train on the batch of each index in `steps`, and return `model`.

    `before_step()` is called between each backward pass and the optimizer step.
    """
    for step in steps:
        compute_loss(model, step, split_batch).backward()
        if before_step is not None:
            before_step()
        optimizer.step()
        optimizer.zero_grad()
    return model


def train_clipped_reference(max_norm, steps=range(6), **options):
    """Train in one process with `clip_grad_norm_` and torch's AdamW. Return the model and the last norm."""
    model = make_model()
    norms = []

    def clip_gradients():
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())

    train_model(model, torch.optim.AdamW(model.parameters(), **options), steps, before_step=clip_gradients)
    assert min(norms) > max_norm, "max_norm must be small enough to clip every step"
    return model, norms[-1]


@functools.cache
def get_mesh(*shape):
    """Return a CPU device mesh, of shape (2,) by default. A 2-D mesh has dimensions "outer" and "inner"."""
    dimension_names = ("outer", "inner") if len(shape) == 2 else None
    return init_device_mesh("cpu", shape or (2,), mesh_dim_names=dimension_names)


def shard_model(model, mesh=None, **options):
    """Apply FSDP2 to the first layer and to the root module, and return `model`."""
    if mesh is None:
        mesh = get_mesh()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def to_full_tensor(tensor):
    """Return a detached copy of `tensor`. A DTensor is gathered, which is a collective operation."""
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    return tensor.detach().clone()


def gather_parameters(model):
    return [to_full_tensor(param) for param in model.parameters()]


def assert_parameters_close(model, reference_model, tolerance=DEFAULT_TOLERANCE):
    torch.testing.assert_close(
        gather_parameters(model), gather_parameters(reference_model), rtol=tolerance, atol=tolerance
    )


def assert_compiled(optimizer, builds=1):
    """Assert that every parameter uses the LLVM backend, and that the plan was built 1 to `builds` times."""
    plan = optimizer.plan()
    assert plan.backends == {"llvm"}, plan
    assert 1 <= plan.builds <= builds, plan.builds
