"""Schedule-free AdamW, with the arguments, modes and checkpoints of the schedulefree package."""

from typing import Any, Unpack, override

from torch import Tensor

from talweg import rules
from talweg.compiler.buffer import STEP
from talweg.engine.param_groups import Group, RuleBinding
from talweg.engine.state import State
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, Pair
from talweg.optim.evaluation import TRAIN_MODE_KEY


class ScheduleFreeAdamW(RuleOptimizer):
    """AdamW without a learning rate schedule. See `talweg.rules.schedule_free_adamw`.

    Gradients are computed at the training weights, and the evaluation weights are an average of the iterates.
    Call `eval()` before evaluating or exporting the model, and `train()` before the next forward pass for
    training. A new optimizer is in train mode.

    The mode is part of the state dict, so a checkpoint of model and optimizer from either mode resumes
    exactly. To allow that, eval mode stores one more copy of the weights.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The weight of the average in the training weights, which must be positive, and the decay of the
            second moment.
        eps: The constant that is added to the denominator.
        weight_decay: The coefficient of the decoupled weight decay.
        warmup_steps: The number of steps over which the learning rate increases linearly.
        r, weight_lr_power: The weight of step t in the average is tʳ·lr^weight_lr_power.
        foreach, fused: Accepted for compatibility; they have no effect.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(
        rules.schedule_free_adamw, {"betas": ("beta1", "beta2")}, {"v": "exp_avg_sq"}, allow_negative_lr=True
    )

    def __init__(
        self, params: Params, lr: Number = 2.5e-3, betas: Pair = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, warmup_steps: int = 0, r: float = 0.0, weight_lr_power: float = 2.0,
        foreach: bool | None = None, *, maximize: bool = False, fused: bool | None = None,
        differentiable: bool = False, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "warmup_steps": warmup_steps,
            "r": r, "weight_lr_power": weight_lr_power, "maximize": maximize,
            "differentiable": differentiable, TRAIN_MODE_KEY: True,
        }  # fmt: skip
        super().__init__(params, defaults, **options)

    @override
    def _derive_training_weights(
        self, tensor: Tensor, current: Tensor, eval_values: Tensor, state: State, group: Group
    ) -> Tensor:
        if "z" not in state:  # a buffer
            return current
        z = state["z"]
        beta1 = float(group["betas"][0]) if state[STEP] > 0 else 1.0  # the first step initializes z
        return current.to(z.dtype).lerp(z, 1 - beta1)

    @override
    def _convert_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Move the scalars that the schedulefree package stores per group into each parameter's state."""
        states = dict(state_dict["state"])
        groups = [dict(group) for group in state_dict["param_groups"]]
        for group in groups:
            if "k" in group:
                scalars = {STEP: group.pop("k")} | {key: group.pop(key) for key in ("lr_max", "weight_sum")}
                group.pop("scheduled_lr", None)
                states |= {index: states[index] | scalars for index in group["params"] if states.get(index)}
        return state_dict | {"state": states, "param_groups": groups}
