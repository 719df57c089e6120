"""Parameters and optimizers, configured identically for talweg and for torch."""

import inspect

import torch

from benchmarks.models import MODELS
from talweg import optim

FUSED_CLASSES = {"SGD": {"momentum": 0.9}, "Adagrad": {}, "Adam": {}, "AdamW": {}}
"""The constructor options of each class for which torch has `fused=True`."""
UNFUSED_CLASSES = {name: {} for name in ("RMSprop", "Adadelta", "Rprop", "NAdam", "Adamax", "RAdam")}
CLASSES = FUSED_CLASSES | UNFUSED_CLASSES

TORCH_MODES = {"for-loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def make_parameters(model, dtype=torch.float32, device="cpu"):
    """Create random parameters and gradients with the shapes of `model`. Convolutions are channels_last."""
    parameters = []
    for shape in MODELS[model]:
        memory_format = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        parameter = torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)
        parameter.uniform_(-0.1, 0.1).requires_grad_()
        parameter.grad = torch.empty_like(parameter).uniform_(-0.01, 0.01)
        parameters.append(parameter)
    return parameters


def make_talweg_optimizer(class_name, parameters, **options):
    return getattr(optim, class_name)(parameters, **(CLASSES[class_name] | options))


def make_torch_optimizer(class_name, parameters, mode, **options):
    """Create torch's optimizer in `mode`, a key of `TORCH_MODES`."""
    all_options = CLASSES[class_name] | options | TORCH_MODES[mode]
    return getattr(torch.optim, class_name)(parameters, **all_options)


def supports_torch_mode(class_name, mode):
    signature = inspect.signature(getattr(torch.optim, class_name))
    return TORCH_MODES[mode].keys() <= signature.parameters.keys()


def assign_gradients(parameters, gradients):
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
