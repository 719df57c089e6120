"""Time `step()` on a model's parameters, in talweg and in torch.optim."""

import copy
import statistics

import torch
from torch import nn

from talweg.lab.comparison.code_snippets import Schedule, create_optimizer, find_class
from talweg.lab.comparison.training import get_synchronized_time
from talweg.lab.errors import InputError
from talweg.lab.optimizer_spec import OptimizerSpec

MIN_SECONDS = 0.03
_STEPS_PER_SAMPLE = 10
"""Each sample is a mean over this many steps, so that it includes periodic work such as SOAP's QR."""
_CONSTANT_SCHEDULE = Schedule("constant", total_steps=1)
_TORCH_MODES = ({"foreach": False}, {"foreach": True}, {"fused": True})


def check_can_step(spec: OptimizerSpec, model: nn.Module) -> None:
    """Raise `InputError` unless `spec` can update a copy of `model`. This also compiles its kernels."""
    try:
        _create_optimizer_for_copy(spec, model).step()
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{spec.label}: {error}") from error


def measure_step_us(spec: OptimizerSpec, model: nn.Module) -> float:
    """Return the microseconds per step on a copy of `model`, which must have gradients."""
    return _time_steps(_create_optimizer_for_copy(spec, model))


def measure_torch_step_us(spec: OptimizerSpec, model: nn.Module) -> float | None:
    """Return the same for torch's fastest mode, or None if torch has no equivalent optimizer."""
    class_name, keywords = find_class(spec)
    if class_name is None or spec.is_matrix_rule or not hasattr(torch.optim, class_name):
        return None
    times = []
    for mode in _TORCH_MODES:
        try:
            parameters = _copy_with_gradients(model).parameters()
            times.append(_time_steps(getattr(torch.optim, class_name)(parameters, **keywords, **mode)))
        except (
            TypeError,
            ValueError,
            RuntimeError,
        ):  # torch lacks the mode or an option, or rejects a tensor
            continue
    return min(times, default=None)


def _create_optimizer_for_copy(spec: OptimizerSpec, model: nn.Module) -> torch.optim.Optimizer:
    optimizer, _ = create_optimizer(spec, _CONSTANT_SCHEDULE, _copy_with_gradients(model))
    return optimizer


def _copy_with_gradients(model: nn.Module) -> nn.Module:
    model_copy = copy.deepcopy(model)
    for parameter_copy, parameter in zip(model_copy.parameters(), model.parameters()):
        parameter_copy.grad = None if parameter.grad is None else parameter.grad.clone()
    return model_copy


def _time_steps(optimizer: torch.optim.Optimizer) -> float:
    device = next(parameter for group in optimizer.param_groups for parameter in group["params"]).device
    optimizer.step()
    durations: list[float] = []
    while not durations or sum(durations) < MIN_SECONDS:
        start_time = get_synchronized_time(device)
        for _ in range(_STEPS_PER_SAMPLE):
            optimizer.step()
        durations.append(get_synchronized_time(device) - start_time)
    return 1e6 * statistics.median(durations) / _STEPS_PER_SAMPLE
