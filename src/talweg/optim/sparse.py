"""SparseAdam, with the arguments and checkpoints of torch.optim."""

from typing import Any, Unpack

import torch

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, Pair, collect_defaults

_DENSE_OPTIONS = ("ema_decay", "track_norms", "differentiable")


class SparseAdam(RuleOptimizer, torch.optim.SparseAdam):
    """Adam on only the entries that a sparse gradient lists. See `talweg.rules.sparse_adam`.

    Unlike torch's class, it also accepts dense gradients, so one optimizer can serve a whole model.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the first and second moments.
        eps: The constant that is added to the denominator.
        maximize: Whether to maximize the objective.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, and for `ema_decay`, `track_norms`, `differentiable`
            or 8-bit state, which need every entry.
    """

    _binding = RuleBinding(
        rules.sparse_adam,
        {"betas": ("beta1", "beta2")},
        {"m": "exp_avg", "v": "exp_avg_sq"},
        ignored_options=("weight_decay",),  # torch's SparseAdam ignores it in a group
        allow_negative_lr=True,
    )

    def __init__(
        self, params: Params, lr: Number = 1e-3, betas: Pair = (0.9, 0.999), eps: float = 1e-8,
        maximize: bool = False, **options: Unpack[CommonOptions],
    ) -> None:  # fmt: skip
        super().__init__(params, collect_defaults(locals()), **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = self.defaults | param_group if isinstance(param_group, dict) else {}
        for name, value in options.items():
            if (name in _DENSE_OPTIONS and value) or (name == "state_dtype" and value == "8bit"):
                raise ValueError(
                    f"{name}={value!r} needs every entry of a parameter, but SparseAdam updates only those "
                    f"that a gradient lists; remove {name}, or use Adam"
                )
        super().add_param_group(param_group)
