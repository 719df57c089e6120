"""ASGD, with the arguments and checkpoints of torch.optim."""

from typing import Unpack

import torch

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, collect_defaults


class ASGD(RuleOptimizer, torch.optim.ASGD):
    """Averaged gradient descent. `eval_weights()` selects the average. See `talweg.rules.asgd`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        lambd: The decay term of the weights and of the step size.
        alpha: The exponent with which the step size decays.
        t0: The step after which averaging starts. Until then, the average is the last iterate.
        weight_decay: The coefficient of the weight that is added to its gradient.
        foreach, capturable: Accepted for compatibility; they have no effect.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(rules.asgd, state_keys={"a": "ax"}, allow_negative_lr=True)

    def __init__(
        self, params: Params, lr: Number = 1e-2, lambd: float = 1e-4, alpha: float = 0.75, t0: float = 1e6,
        weight_decay: float = 0, foreach: bool | None = None, maximize: bool = False,
        differentiable: bool = False, capturable: bool = False, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, collect_defaults(locals()), **options)
