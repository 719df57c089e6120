"""AdEMAMix, with the arguments and checkpoints of pytorch_optimizer."""

from typing import Any, Unpack

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, collect_defaults
from talweg.optim.foreign_checkpoints import move_step_counts_to_states


class AdEMAMix(RuleOptimizer):
    """Adam with a second, slow average of the gradient. See `talweg.rules.ademamix`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the fast average, of the second moment and of the slow average.
        weight_decay: The coefficient of the weight that is added to its gradient.
        weight_decouple: Decay the weights as AdamW does, instead of adding the decay to the gradient.
        fixed_decay: Do not multiply a decoupled decay by `lr`.
        alpha: The weight of the slow average.
        t_alpha_beta3: The number of steps over which `alpha` and the third beta warm up.
        eps: The constant that is added to the denominator.
        maximize: Whether to maximize the objective.
        foreach: Accepted for compatibility; it has no effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(
        rules.ademamix,
        {"betas": ("beta1", "beta2", "beta3")},
        {"m": "exp_avg", "v": "exp_avg_sq", "slow": "exp_avg_slow"},
        allow_negative_lr=True,
    )

    def __init__(
        self, params: Params, lr: Number = 1e-3, betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0, weight_decouple: bool = False, fixed_decay: bool = False,
        alpha: float = 5.0, t_alpha_beta3: float | None = None, eps: float = 1e-8, maximize: bool = False,
        foreach: bool | None = None, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, collect_defaults(locals()), **options)

    def _convert_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return move_step_counts_to_states(state_dict)
