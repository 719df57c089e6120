"""Prodigy, with the arguments and checkpoints of prodigyopt."""

import math
from typing import Any, Unpack

import torch.distributed as dist

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, Pair, collect_defaults
from talweg.optim.foreign_checkpoints import copy_containers

_GLOBAL_KEYS = ("d", "d_max", "d_numerator", "k")


class Prodigy(RuleOptimizer):
    """Adam that estimates its own learning rate, which `lr` multiplies. See `talweg.rules.prodigy`.

    Groups may differ in `lr` and `weight_decay`. They share `d`, so `beta3` (or the second beta), `d0`,
    `d_coef` and `growth_rate` must be equal in all of them.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The factor for the estimate `d`. Keep it at 1, apart from a schedule.
        betas: The decays of the first and second moments.
        beta3: The decay of the sums that estimate `d`. By default, the square root of the second beta.
        eps: The constant that is added to the denominator.
        weight_decay: The decay of the weights. See `decouple`.
        decouple: Decay the weights as AdamW does, instead of adding the decay to the gradient.
        use_bias_correction: Whether to apply Adam's bias correction.
        safeguard_warmup: Keep a learning rate warm-up from inflating `d`.
        d0: The first value of `d`.
        d_coef: A factor for each estimate of `d`.
        growth_rate: The largest factor by which `d` may grow in a step.
        fsdp_in_use: Sum over all processes, as `norm_group=torch.distributed.group.WORLD` does. The DTensors
            of FSDP2 do not need it.
        slice_p: Must be 1. `state_dtype` reduces the size of the state.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = RuleBinding(
        rules.prodigy,
        {"betas": ("beta1", "beta2")},
        {"m": "exp_avg", "v": "exp_avg_sq", "x0": "p0"},
        allow_negative_lr=True,
    )

    def __init__(
        self, params: Params, lr: Number = 1.0, betas: Pair = (0.9, 0.999), beta3: float | None = None,
        eps: float = 1e-8, weight_decay: float = 0, decouple: bool = True, use_bias_correction: bool = False,
        safeguard_warmup: bool = False, d0: float = 1e-6, d_coef: float = 1.0, growth_rate: float = math.inf,
        fsdp_in_use: bool = False, slice_p: int = 1, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        defaults = collect_defaults(locals(), "fsdp_in_use", "slice_p")
        if slice_p != 1:
            raise ValueError(f"slice_p must be 1, got {slice_p!r}; to save memory, pass state_dtype='8bit'")
        if fsdp_in_use:
            options.setdefault("norm_group", dist.group.WORLD)
        super().__init__(params, defaults, **options)

    @property
    def d(self) -> float:
        """The current estimate of the distance to the solution. The learning rate is `d` times `lr`."""
        estimates = (float(state["d"]) for state in self.state.values() if "d" in state)
        return next(estimates, 0.0) or float(self.param_groups[0]["d0"])

    def _convert_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Convert prodigyopt's format, which has `d` in the groups, and flattens `s` and `p0`."""
        state_dict = copy_containers(state_dict)
        for group in state_dict["param_groups"]:
            if "d_numerator" not in group:
                continue
            if group.get("slice_p", 1) != 1:
                raise ValueError(f"the state must have been saved with slice_p=1, got {group['slice_p']!r}")
            global_values = {key: group.pop(key) for key in _GLOBAL_KEYS}
            for key in ("d_hat", "d_denom", "slice_p", "fsdp_in_use"):
                group.pop(key, None)
            for state in filter(None, map(state_dict["state"].get, group["params"])):
                shape = state["exp_avg_sq"].shape
                state["s"] = state["s"].reshape(shape)
                state["p0"] = state["p0"].expand(shape.numel()).reshape(shape)  # one 0 stands for all
                state.update(global_values)
        return state_dict
