"""Lion, with the arguments and checkpoints of lion-pytorch."""

from typing import Unpack

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, Pair


class Lion(RuleOptimizer):
    """Sign-based updates with one moment per parameter. See `talweg.rules.lion`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The weight of the momentum in the update, and the decay of the momentum.
        weight_decay: Each step decays the weights by lr·weight_decay, as in AdamW.
        use_triton, foreach, fused: Accepted for compatibility; they have no effect.
        decoupled_weight_decay: Divide the decay by the initial `lr`, so that only the schedule scales it.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(
        rules.lion,
        {"betas": ("beta1", "beta2")},
        {"m": "exp_avg"},
        stores_step_count=False,
        allow_negative_lr=True,
    )

    def __init__(
        self, params: Params, lr: Number = 1e-4, betas: Pair = (0.9, 0.99), weight_decay: float = 0.0,
        use_triton: bool = False, decoupled_weight_decay: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, fused: bool | None = None, differentiable: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        if decoupled_weight_decay and lr == 0:
            raise ValueError("decoupled_weight_decay=True divides the decay by lr, so lr cannot be 0")
        defaults = {
            "lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize,
            "decay_lr": float(lr) if decoupled_weight_decay else None, "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, defaults, **options)
