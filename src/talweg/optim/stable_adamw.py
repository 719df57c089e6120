"""StableAdamW, with the arguments and checkpoints of torch-optimi."""

from typing import Any, Unpack

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, Pair
from talweg.optim.foreign_checkpoints import move_step_counts_to_states

_UNUSED_STATE_KEYS = ("eps_sq", "kahan_comp", "mean_square")


class StableAdamW(RuleOptimizer):
    """AdamW with Adafactor's update clipping. See `talweg.rules.stable_adamw`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the first and second moments.
        weight_decay: The coefficient of the decoupled weight decay.
        eps: The constant that is added to the denominator.
        decouple_lr: Divide the weight decay by `max_lr`, so that only the schedule scales it.
        max_lr: The largest scheduled learning rate. By default, `lr`.
        kahan_sum, foreach, triton: Accepted for compatibility; they have no effect. 16-bit weights are
            rounded stochastically, or not at all with `master_weights=True`.
        gradient_release: Must be False. `backward_step` frees each gradient early.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(
        rules.stable_adamw,
        {"betas": ("beta1", "beta2")},
        {"m": "exp_avg", "v": "exp_avg_sq"},
        allow_negative_lr=True,
    )

    def __init__(
        self, params: Params, lr: Number = 1e-3, betas: Pair = (0.9, 0.99), weight_decay: float = 1e-2,
        eps: float = 1e-6, decouple_lr: bool = False, max_lr: float | None = None,
        kahan_sum: bool | None = None, foreach: bool | None = None, triton: bool | None = None,
        gradient_release: bool = False, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        if gradient_release:
            raise ValueError("gradient_release must be False; call optimizer.backward_step(loss) instead")
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "eps": eps, "decay_lr": None}
        if decouple_lr:
            defaults["decay_lr"] = float(lr if max_lr is None else max_lr)
        super().__init__(params, defaults, **options)

    def _convert_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        state_dict = move_step_counts_to_states(state_dict)
        for group in state_dict["param_groups"]:
            if "decouple_lr" in group:
                group["betas"] = group.pop("beta1"), group.pop("beta2")
                max_lr = group.pop("max_lr")
                group["decay_lr"] = max_lr if group.pop("decouple_lr") else None
        for state in state_dict["state"].values():
            for key in _UNUSED_STATE_KEYS:
                state.pop(key, None)
        return state_dict
