"""Generate the PyTorch code that creates an optimizer and its scheduler.

The lab trains with the objects that this code creates, so the printed code is what was measured.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from talweg import optim, rules
from talweg.graph.annotations import get_parameters
from talweg.lab.errors import InputError
from talweg.lab.optimizer_spec import OptimizerSpec

type OptimizerAndScheduler = tuple[Optimizer, LRScheduler | None]

_CLASS_NAMES = {name.lower(): name for name in optim.__all__} | {"momentum": "SGD"}
# Schedule-free AdamW replaces a decay by averaging. Rprop reads lr only as its initial step size.
_SELF_SCHEDULED_FUNCTIONS = (rules.schedule_free_adamw.function, rules.rprop.function)
_DECAY_FORMULAS = {"linear": "1 - progress", "cosine": "(1 + math.cos(math.pi * progress)) / 2"}
_SCHEDULER_TEMPLATE = """
def get_lr_factor(step, warmup_steps={warmup_steps}, total_steps={total_steps}):
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = min(1, (step - warmup_steps) / (total_steps - warmup_steps))
    return {decay_formula}

scheduler = optim.lr_scheduler.LambdaLR(optimizer, get_lr_factor)  # step it after each optimizer.step()"""


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up and a "linear" or "cosine" decay to zero, or a "constant" learning rate."""

    name: str
    total_steps: int
    warmup_fraction: float = 0.1

    def __post_init__(self) -> None:
        if self.name not in (*_DECAY_FORMULAS, "constant"):
            raise InputError(f"schedule must be 'linear', 'cosine' or 'constant', got {self.name!r}")

    @property
    def warmup_steps(self) -> int:
        return min(round(self.warmup_fraction * self.total_steps), self.total_steps - 1)

    def applies_to(self, spec: OptimizerSpec) -> bool:
        """Return whether a scheduler changes the learning rate of `spec`."""
        is_self_scheduled = spec.rule.function in _SELF_SCHEDULED_FUNCTIONS
        return self.name != "constant" and spec.has_lr and not is_self_scheduled

    def format_code(self) -> str:
        """Return the code that defines `scheduler` for an existing `optimizer`."""
        return _SCHEDULER_TEMPLATE.format(
            warmup_steps=self.warmup_steps,
            total_steps=self.total_steps,
            decay_formula=_DECAY_FORMULAS[self.name],
        )


def find_class(spec: OptimizerSpec) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the `talweg.optim` class for `spec` and its keywords.

    The name is None if only `optim.from_rule` can express `spec`.
    """
    class_name = _CLASS_NAMES.get(spec.rule.name.replace("_", "")) if spec.is_builtin else None
    if class_name is None:
        return None, dict(spec.hyperparameters)
    optimizer_class = getattr(optim, class_name)
    values = spec.values
    for key, names in optimizer_class._binding.tuple_options.items():
        values[key] = tuple(values.pop(name) for name in names)
    defaults = {name: option.default for name, option in spec.rule.all_options.items()}
    class_defaults = {name: parameter.default for name, parameter in get_parameters(optimizer_class).items()}
    # Given a module, a matrix class has its rule's defaults, although Muon's signature shows torch's.
    defaults = class_defaults | defaults if spec.is_matrix_rule else defaults | class_defaults
    keywords = {name: value for name, value in values.items() if name == "lr" or value != defaults[name]}
    try:
        optimizer_class([torch.zeros(1, 1)], **keywords)
    except (TypeError, ValueError):  # the class follows torch's signature, which lacks some options
        return None, dict(spec.hyperparameters)
    return class_name, keywords


def format_code(spec: OptimizerSpec, schedule: Schedule) -> str:
    """Return a script that defines `optimizer` for `model`, and `scheduler` if `schedule` applies."""
    imports = ["import math"] if schedule.name == "cosine" and schedule.applies_to(spec) else []
    imports.append("from talweg import optim")
    if spec.reference is not None:
        imports.append(spec.reference.format_import())
    return "\n".join([*imports, "", _format_statements(spec, schedule)])


def create_optimizer(spec: OptimizerSpec, schedule: Schedule, model: nn.Module) -> OptimizerAndScheduler:
    """Execute the statements of `format_code` on `model`."""
    namespace = {_get_rule_variable(spec): spec.rule, "math": math, "optim": optim, "model": model}
    exec(_format_statements(spec, schedule), namespace)
    return namespace["optimizer"], namespace.get("scheduler")  # type: ignore[return-value]


def create_scheduler(optimizer: Optimizer, schedule: Schedule) -> LRScheduler:
    """Return the scheduler of `schedule` for any PyTorch optimizer."""
    namespace: dict[str, Any] = {"math": math, "optim": optim, "optimizer": optimizer}
    exec(schedule.format_code(), namespace)
    return namespace["scheduler"]  # type: ignore[no-any-return]


def _get_rule_variable(spec: OptimizerSpec) -> str:
    name = spec.reference.name if spec.reference else spec.rule.name
    return name if name.isidentifier() else "rule"


def _format_statements(spec: OptimizerSpec, schedule: Schedule) -> str:
    needs_warmup = spec.rule.function is rules.schedule_free_adamw.function and schedule.name != "constant"
    if needs_warmup and "warmup_steps" not in spec.hyperparameters:
        spec = spec.with_hyperparameters(warmup_steps=schedule.warmup_steps)
    constructor, keywords = find_class(spec)
    is_routed = spec.is_matrix_rule and constructor is not None
    if constructor is None:
        constructor = f"from_rule({repr(spec.rule.name) if spec.is_builtin else _get_rule_variable(spec)})"

    lines = []
    needs_module = is_routed or spec.hyperparameters.get("ema_decay")  # an EMA also averages buffers
    parameters = "model" if needs_module else "model.parameters()"
    if spec.values.get("weight_decay") and not is_routed:
        parameters = "groups, module=model" if needs_module else "groups"
        lines += [
            "groups = [  # no weight decay on biases and norms",
            '    {"params": [p for p in model.parameters() if p.ndim > 1]},',
            '    {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},',
            "]",
        ]
    arguments = [parameters, *(f"{name}={_format_literal(value)}" for name, value in keywords.items())]
    comment = "  # evaluate inside optimizer.eval_weights()" if spec.has_eval_weights else ""
    lines.append(f"optimizer = optim.{constructor}({', '.join(arguments)}){comment}")
    if schedule.applies_to(spec):
        lines.append(schedule.format_code())
    return "\n".join(lines)


def _format_literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_format_literal, value))})"
    return f"float('{value}')" if value in (math.inf, -math.inf) else repr(value)
