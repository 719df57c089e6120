"""Adafactor, with the arguments and checkpoints of torch.optim."""

from typing import Unpack

import torch

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number


class Adafactor(RuleOptimizer, torch.optim.Adafactor):
    """RMSProp with one number of state per row and per column. See `talweg.rules.adafactor`.

    A `channels_last` weight with filters larger than 1×1 is updated through a contiguous copy.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        beta2_decay: Step t has the second-moment decay 1 − t^beta2_decay.
        eps: The lower bounds of the gradient's and of the weight's root mean square. None is the machine
            epsilon of float32, or of float64 for float64 weights.
        d: The largest root mean square of an update.
        weight_decay: Each step multiplies the weights by 1 − lr·weight_decay.
        foreach: Accepted for compatibility; it has no effect.
        maximize: Whether to maximize the objective.
        relative_step: Limit `lr` to 1 / √step.
        scale_parameter: Multiply `lr` by the weight's root mean square.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(
        rules.adafactor,
        {"eps": ("eps1", "eps2")},
        {"r": "row_var", "c": "col_var", "v": "variance"},
        allow_negative_lr=True,
    )
    _checkpoint_invariant_options = ("relative_step", "scale_parameter")

    def __init__(
        self, params: Params, lr: Number = 1e-2, beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0, weight_decay: float = 0.0, *,
        foreach: bool | None = None, maximize: bool = False, relative_step: bool = True,
        scale_parameter: bool = True, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay,
            "foreach": foreach, "maximize": maximize,
        }  # fmt: skip
        super().__init__(
            params, defaults, relative_step=relative_step, scale_parameter=scale_parameter, **options
        )
