"""Replacements for torch.optim's classes. Each maps torch's arguments and state keys to those of a rule.

`foreach`, `fused` and `capturable` are stored in the parameter groups and have no effect.
Each class inherits from its torch.optim counterpart only so that `isinstance` checks pass.
"""

import functools
from typing import Any, Literal, Unpack

import torch
from torch import Tensor

from talweg import rules
from talweg.engine.param_groups import RuleBinding
from talweg.optim.base import CommonOptions, Params, RuleOptimizer

type Number = float | Tensor
type Pair = tuple[Number, Number]

_create_binding = functools.partial(RuleBinding, allow_negative_lr=True)
_BETAS = {"betas": ("beta1", "beta2")}
_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}


def collect_defaults(arguments: dict[str, Any], *excluded_names: str) -> dict[str, Any]:
    """Return the group defaults among `arguments`, which is a constructor's `locals()`."""
    excluded_names += ("self", "params", "options", "__class__")
    return {name: value for name, value in arguments.items() if name not in excluded_names}


# fmt: off
class SGD(RuleOptimizer, torch.optim.SGD):
    """Gradient descent, with optional momentum. See `talweg.rules.momentum`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        momentum: The decay of the momentum.
        dampening: The fraction of the gradient that is left out of the momentum.
        weight_decay: The coefficient of the weight that is added to its gradient.
        nesterov: Whether to use Nesterov momentum.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        lr_inside: Whether the momentum accumulates lr·gradient, as in Keras.
        foreach, fused: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.momentum, state_keys={"m": "momentum_buffer"}, stores_step_count=False)
    _checkpoint_invariant_options = ("lr_inside",)

    def __init__(
        self, params: Params, lr: Number = 1e-3, momentum: float = 0, dampening: float = 0,
        weight_decay: Number = 0, nesterov: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, differentiable: bool = False, fused: bool | None = None,
        lr_inside: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, collect_defaults(locals(), "lr_inside"), lr_inside=lr_inside, **options)


class NAG(RuleOptimizer):
    """Nesterov's accelerated gradient. `eval_weights()` selects its iterates. See `talweg.rules.nag`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        momentum: The decay of the momentum.
        weight_decay: The coefficient of the weight that is added to its gradient.
        decoupled_weight_decay: Whether to decay the weights as AdamW does.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        foreach, capturable, fused: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.nag, state_keys={"u": "look_ahead"})

    def __init__(
        self, params: Params, lr: Number = 1e-3, momentum: float = 0.9, weight_decay: float = 0, *,
        decoupled_weight_decay: bool = False, maximize: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()), **options)


class CountScaled(RuleOptimizer):
    """Steps scaled by how often each weight has had a gradient. See `talweg.rules.count_scaled`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        eps: The constant that is added to the count.
        weight_decay: The coefficient of the weight that is added to its gradient.
        decoupled_weight_decay: Whether to decay the weights as AdamW does.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        foreach, capturable, fused: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.count_scaled, state_keys={"n": "count"})

    def __init__(
        self, params: Params, lr: Number = 1e-2, eps: float = 1e-6, weight_decay: float = 0, *,
        decoupled_weight_decay: bool = False, maximize: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()), **options)


class Adagrad(RuleOptimizer, torch.optim.Adagrad):
    """AdaGrad. See `talweg.rules.adagrad`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        lr_decay: Step t divides `lr` by 1 + (t − 1)·lr_decay.
        weight_decay: The coefficient of the weight that is added to its gradient.
        initial_accumulator_value: The initial sum of squared gradients.
        eps: The constant that is added to the denominator.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        eps_inside: Whether to add `eps` inside the square root.
        foreach, fused: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.adagrad, state_keys={"s": "sum"})
    _checkpoint_invariant_options = ("eps_inside",)

    def __init__(
        self, params: Params, lr: Number = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool = False, fused: bool | None = None,
        eps_inside: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals(), "eps_inside"), eps_inside=eps_inside, **options)

    def share_memory(self) -> None:
        """Allocate the state and move it to shared memory."""
        self._engine.sync_param_groups(self.param_groups)
        self._engine.allocate_states(self.state)
        for state in self.state.values():
            for tensor in state.values():
                tensor.share_memory_()


class Rprop(RuleOptimizer, torch.optim.Rprop):
    """Resilient backpropagation. See `talweg.rules.rprop`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The initial step size.
        etas: The factors by which a step size shrinks and grows.
        step_sizes: The smallest and the largest step size.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        capturable, foreach: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(
        rules.rprop,
        tuple_options={"etas": ("eta_minus", "eta_plus"), "step_sizes": ("step_min", "step_max")},
        state_keys={"previous": "prev", "size": "step_size"},
        ignored_options=("weight_decay",),  # torch's Rprop ignores it in a group
    )

    def __init__(
        self, params: Params, lr: Number = 1e-2, etas: Pair = (0.5, 1.2), step_sizes: Pair = (1e-6, 50), *,
        capturable: bool = False, foreach: bool | None = None, maximize: bool = False,
        differentiable: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()), **options)


class RMSprop(RuleOptimizer, torch.optim.RMSprop):
    """RMSProp. See `talweg.rules.rmsprop`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        alpha: The decay of the second moment.
        eps: The constant that is added to the denominator.
        weight_decay: The coefficient of the weight that is added to its gradient.
        momentum: The decay of the momentum.
        centered: Whether to divide by the gradient's standard deviation.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        eps_inside: Whether to add `eps` inside the square root.
        capturable, foreach: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(
        rules.rmsprop,
        state_keys={"s": "square_avg", "m": "momentum_buffer", "mean": "grad_avg", "power": "square_avg"},
    )
    _checkpoint_invariant_options = ("eps_inside",)

    def __init__(
        self, params: Params, lr: Number = 1e-2, alpha: float = 0.99, eps: float = 1e-8,
        weight_decay: float = 0, momentum: float = 0, centered: bool = False, capturable: bool = False,
        foreach: bool | None = None, maximize: bool = False, differentiable: bool = False, *,
        eps_inside: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals(), "eps_inside"), eps_inside=eps_inside, **options)


class Adadelta(RuleOptimizer, torch.optim.Adadelta):
    """Adadelta. See `talweg.rules.adadelta`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        rho: The decay of both moving averages.
        eps: The constant that is added to both averages. It sets the size of the first step.
        weight_decay: The coefficient of the weight that is added to its gradient.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        foreach, capturable: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.adadelta, state_keys={"s": "square_avg", "u": "acc_delta"})

    def __init__(
        self, params: Params, lr: Number = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0,
        foreach: bool | None = None, *, capturable: bool = False, maximize: bool = False,
        differentiable: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()), **options)


class Adam(RuleOptimizer, torch.optim.Adam):
    """Adam. See `talweg.rules.adam`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the first and second moments.
        eps: The constant that is added to the denominator.
        weight_decay: The coefficient of the weight that is added to its gradient.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        decoupled_weight_decay: Whether to decay the weights as AdamW does.
        foreach, capturable, fused: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.adam, _BETAS, _MOMENTS | {"v_max": "max_exp_avg_sq"})

    def __init__(
        self, params: Params, lr: Number = 1e-3, betas: Pair = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, amsgrad: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, decoupled_weight_decay: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        betas = tuple(betas) if isinstance(betas, list) else betas
        super().__init__(params, collect_defaults(locals()), **options)


class AdamW(Adam, torch.optim.AdamW):
    """Adam with decoupled weight decay. See `talweg.rules.adamw`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the first and second moments.
        eps: The constant that is added to the denominator.
        weight_decay: Each step multiplies the weights by 1 − lr·weight_decay.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        foreach, capturable, fused: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    def __init__(
        self, params: Params, lr: Number = 1e-3, betas: Pair = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, **collect_defaults(locals()), decoupled_weight_decay=True, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class NAdam(RuleOptimizer, torch.optim.NAdam):
    """Adam with Nesterov momentum. See `talweg.rules.nadam`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the first and second moments.
        eps: The constant that is added to the denominator.
        weight_decay: The coefficient of the weight that is added to its gradient.
        momentum_decay: The rate at which the momentum rises to the first beta.
        decoupled_weight_decay: Whether to decay the weights as AdamW does.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        form: The bias correction of torch ("dozat"), of textbooks ("ruder") or of optax ("constant").
        foreach, capturable: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.nadam, _BETAS, _MOMENTS | {"product": "mu_product"})
    _checkpoint_invariant_options = ("form",)

    def __init__(
        self, params: Params, lr: Number = 2e-3, betas: Pair = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, momentum_decay: float = 4e-3, decoupled_weight_decay: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, form: Literal["dozat", "ruder", "constant"] = "dozat",
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals(), "form"), form=form, **options)


class Adamax(RuleOptimizer, torch.optim.Adamax):
    """Adam with the infinity norm. See `talweg.rules.adamax`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the first moment and of the maximum magnitude.
        eps: The constant that is added to the denominator.
        weight_decay: The coefficient of the weight that is added to its gradient.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        foreach, capturable: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.adamax, _BETAS, {"m": "exp_avg", "u": "exp_inf"})

    def __init__(
        self, params: Params, lr: Number = 2e-3, betas: Pair = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, foreach: bool | None = None, *, maximize: bool = False,
        differentiable: bool = False, capturable: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()), **options)


class RAdam(RuleOptimizer, torch.optim.RAdam):
    """Rectified Adam. See `talweg.rules.radam`.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        lr: The learning rate.
        betas: The decays of the first and second moments.
        eps: The constant that is added to the denominator.
        weight_decay: The coefficient of the weight that is added to its gradient.
        decoupled_weight_decay: Whether to decay the weights as AdamW does.
        maximize: Whether to maximize the objective.
        differentiable: Whether autograd records the step.
        foreach, capturable: Accepted for compatibility, without effect.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or an option does not apply to this rule.
    """

    _binding = _create_binding(rules.radam, _BETAS, _MOMENTS)

    def __init__(
        self, params: Params, lr: Number = 1e-3, betas: Pair = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, decoupled_weight_decay: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()), **options)
