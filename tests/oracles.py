"""The test cases for every rule and option, each with a reference optimizer that shares no code with talweg.

The reference is torch's single-tensor implementation if torch has the variant, and otherwise a formula here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from talweg import optim

TORCH_CLASSES = [
    "SGD",
    "Adagrad",
    "Rprop",
    "RMSprop",
    "Adadelta",
    "Adam",
    "AdamW",
    "NAdam",
    "Adamax",
    "RAdam",
]
CLASSES = [*TORCH_CLASSES, "NAG", "CountScaled"]
DEFAULT_LR = 0.05


class ReferenceOptimizer(torch.optim.Optimizer):
    """Updates each parameter with `formula(x, g, state, t, group)`.

    The formula gets the weights `x`, the gradient `g`, the parameter's state dict, the 1-based step count `t`
    and the parameter group. It updates `state` in place and returns the new weights.
    """

    def __init__(self, params, formula, **defaults):
        super().__init__(params, defaults)
        self.formula = formula

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                state["t"] = state.get("t", 0) + 1
                param.copy_(self.formula(param, param.grad, state, state["t"], group))


def apply_keras_momentum(x, g, state, t, group):
    """Apply momentum with the learning rate inside the velocity."""
    state["v"] = group["momentum"] * state.get("v", 0) - group["lr"] * g
    if group.get("nesterov"):
        return x + group["momentum"] * state["v"] - group["lr"] * g
    return x + state["v"]


def apply_nesterov(x, g, state, t, group):
    """Update the iterate `theta` and the velocity `v`, and return the point of the next gradient.

    `mu` is the momentum with which that look-ahead point was computed.
    """
    state["v"] = state.get("mu", 0) * state.get("v", 0) - group["lr"] * g
    state["theta"] = state.get("theta", x) + state["v"]
    state["mu"] = group["momentum"]
    return state["theta"] + state["mu"] * state["v"]


def apply_count_scaled(x, g, state, t, group):
    state["nonzero_count"] = state.get("nonzero_count", 0) + (g != 0).double()
    return x - group["lr"] * g / (state["nonzero_count"] + group["eps"]).sqrt()


def apply_adagrad_eps_inside(x, g, state, t, group):
    state["square_sum"] = state.get("square_sum", 0) + g * g
    return x - group["lr"] * g / (state["square_sum"] + group["eps"]).sqrt()


def apply_rmsprop_eps_inside(x, g, state, t, group):
    alpha = group["alpha"]
    state["square_mean"] = alpha * state.get("square_mean", 0) + (1 - alpha) * g * g
    return x - group["lr"] * g / (state["square_mean"] + group["eps"]).sqrt()


def apply_textbook_nadam(x, g, state, t, group):
    """Apply NAdam without a momentum schedule, in the form "ruder" or "constant"."""
    beta1, beta2 = group["betas"]
    m = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    state.update(m=m, v=v)
    if group["form"] == "ruder":
        look_ahead_m = (beta1 * m + (1 - beta1) * g) / (1 - beta1**t)
    else:
        look_ahead_m = beta1 * m / (1 - beta1 ** (t + 1)) + (1 - beta1) * g / (1 - beta1**t)
    return x - group["lr"] * look_ahead_m / ((v / (1 - beta2**t)).sqrt() + group["eps"])


@dataclass
class OptimizerCase:
    """An optimizer class with its options.

    Attributes:
        name: The class name in `talweg.optim`.
        options: Constructor arguments for both the optimizer and its reference.
        formula: The formula of a `ReferenceOptimizer`, or None to use the `torch.optim` class `name`.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    formula: Callable[..., torch.Tensor] | None = None

    def __str__(self):
        option_labels = [key if value is True else f"{key}={value}" for key, value in self.options.items()]
        return "-".join([self.name, *option_labels])

    def create_optimizer(self, params, **overrides):
        options = {"lr": DEFAULT_LR} | self.options | overrides
        return getattr(optim, self.name)(params, **options)

    def create_reference(self, params):
        options = {"lr": DEFAULT_LR} | self.options
        if self.formula is None:
            return getattr(torch.optim, self.name)(params, **options, foreach=False)
        return ReferenceOptimizer(params, self.formula, **options)


DECAY_AND_MAXIMIZE = {"weight_decay": 0.1, "maximize": True}
DECOUPLED_DECAY = {"weight_decay": 0.1, "decoupled_weight_decay": True}
NADAM_OPTIONS = {"betas": (0.8, 0.95), "eps": 1e-6}

# One case per class. SGD uses momentum, so that every case has state.
BASIC_CASES = [
    OptimizerCase("SGD", {"momentum": 0.9}),
    *(OptimizerCase(name) for name in TORCH_CLASSES if name != "SGD"),
    OptimizerCase("NAG", {"momentum": 0.9}, apply_nesterov),
    OptimizerCase("CountScaled", {"eps": 1e-6}, apply_count_scaled),
]
CASES = [
    *BASIC_CASES,
    OptimizerCase("SGD"),
    OptimizerCase("SGD", {"momentum": 0.9, "dampening": 0.3, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("SGD", {"momentum": 0.9, "nesterov": True}),
    OptimizerCase("SGD", {"momentum": 0.9, "lr_inside": True}, apply_keras_momentum),
    OptimizerCase("SGD", {"momentum": 0.9, "lr_inside": True, "nesterov": True}, apply_keras_momentum),
    OptimizerCase(
        "Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 1e-3, **DECAY_AND_MAXIMIZE}
    ),
    OptimizerCase("Adagrad", {"eps": 1e-4, "eps_inside": True}, apply_adagrad_eps_inside),
    OptimizerCase("Rprop", {"etas": (0.3, 1.5), "step_sizes": (0.01, 0.1), "maximize": True}),
    OptimizerCase("RMSprop", {"alpha": 0.9, "momentum": 0.5, "eps": 1e-3, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("RMSprop", {"centered": True}),
    OptimizerCase("RMSprop", {"centered": True, "momentum": 0.5}),
    OptimizerCase("RMSprop", {"alpha": 0.9, "eps": 1e-4, "eps_inside": True}, apply_rmsprop_eps_inside),
    OptimizerCase("Adadelta", {"lr": 2.0, "rho": 0.7, "eps": 1e-3, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("Adam", {"amsgrad": True, "betas": (0.8, 0.7), "eps": 1e-3, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("Adam", DECOUPLED_DECAY),
    OptimizerCase("AdamW", {"amsgrad": True, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("NAdam", {"momentum_decay": 1.0, "eps": 1e-3, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("NAdam", DECOUPLED_DECAY),
    OptimizerCase("NAdam", {"form": "ruder", **NADAM_OPTIONS}, apply_textbook_nadam),
    OptimizerCase("NAdam", {"form": "constant", **NADAM_OPTIONS}, apply_textbook_nadam),
    OptimizerCase("Adamax", {"eps": 1e-3, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("RAdam", {"betas": (0.8, 0.9), "eps": 1e-3, **DECAY_AND_MAXIMIZE}),
    OptimizerCase("RAdam", DECOUPLED_DECAY),
]
