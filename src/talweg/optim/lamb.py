"""LAMB, with the arguments and checkpoints of timm's `Lamb`."""

from typing import Any, Unpack

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, Pair, collect_defaults
from talweg.optim.foreign_checkpoints import move_step_counts_to_states


class LAMB(RuleOptimizer):
    """AdamW's update, rescaled for each tensor to the norm of its weights. See `talweg.rules.lamb`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        bias_correction: Whether to correct the moments' initial bias.
        betas: The decays of the first and second moments.
        eps: The constant that is added to the denominator.
        weight_decay: The coefficient of the weight that is added to the update.
        grad_averaging: Whether the first moment scales the gradient by 1 − beta1.
        max_grad_norm: The common option, which is on by default here. None turns clipping off.
        trust_clip: Limit the ratio of the weight's norm to the update's to 1.
        always_adapt: Apply that ratio in groups without weight decay too.
        caution: Drop the elements of the update whose sign differs from the gradient's.
        decoupled_decay: Decay the weights outside the ratio.
        corrected_weight_decay: Multiply that decay by lr / the initial lr.
        foreach: Accepted for compatibility; it has no effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(
        rules.lamb, {"betas": ("beta1", "beta2")}, {"m": "exp_avg", "v": "exp_avg_sq"}, allow_negative_lr=True
    )
    _checkpoint_invariant_options = ("grad_averaging",)

    def __init__(  # type: ignore[misc]  # max_grad_norm is a common option with another default
        self, params: Params, lr: Number = 1e-3, bias_correction: bool = True, betas: Pair = (0.9, 0.999),
        eps: float = 1e-6, weight_decay: float = 1e-2, grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0, trust_clip: bool = False, always_adapt: bool = False,
        caution: bool = False, decoupled_decay: bool = False, corrected_weight_decay: bool = False,
        foreach: bool | None = None, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        defaults = collect_defaults(locals(), "corrected_weight_decay")
        defaults["decay_lr"] = float(lr) if corrected_weight_decay else None
        super().__init__(params, defaults, **options)

    def _convert_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        state_dict = move_step_counts_to_states(state_dict)
        for group in state_dict["param_groups"]:
            if "max_lr_snapshot" in group:
                max_lr = group.pop("max_lr_snapshot")
                group["decay_lr"] = float(max_lr) if group.pop("corrected_weight_decay", False) else None
        return state_dict
