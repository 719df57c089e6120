"""Optimizers that apply a matrix rule to a model's hidden matrices, and AdamW to its other parameters."""

import numbers
from typing import Any, Literal, Unpack, override

import torch
from torch import nn

from talweg import rules
from talweg.engine.param_groups import Group, RuleBinding
from talweg.engine.report import PlanReport, Route
from talweg.optim import modules, routing, torch_internals
from talweg.optim.base import CommonOptions, Params, RuleOptimizer
from talweg.optim.classes import Number, Pair, collect_defaults
from talweg.rules.matrix import LearningRateAdjustment

type Coefficients = tuple[float, float, float] | Literal["polar_express"]

_TORCH_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ADAMW_BETAS = {"adamw_betas": ("adamw_beta1", "adamw_beta2")}
_MUON_STATE_KEYS = {"m": "momentum_buffer", "adamw_m": "exp_avg", "adamw_v": "exp_avg_sq"}


class _MatrixOptimizer(RuleOptimizer):
    """The routing that all matrix rules share."""

    @override
    def _create_param_groups(self, module: nn.Module) -> list[Group]:
        return routing.create_param_groups(module)

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        is_routed = isinstance(param_group, dict) and "use_muon" in param_group
        super().add_param_group(param_group)
        try:
            self._validate_last_group(is_routed)
        except ValueError:
            self.param_groups.pop()
            raise

    def _validate_last_group(self, is_routed: bool) -> None:
        rule, group = self._binding.rule, self.param_groups[-1]
        static_values = {
            name: value
            for name, value in self._binding.unpack_group(group).items()
            if rule.all_options[name].takes_any_constant
        }
        rule.get_variant(rule.get_static_options(rule.validate_options(static_values)), 2)  # checks them
        max_size = group.get("max_precondition_dim", 1)
        if not isinstance(max_size, numbers.Real) or not float(max_size) > 0:
            raise ValueError(f"max_precondition_dim must be a positive number, got {max_size!r}")
        if any(map(torch_internals.is_flattened_shard, group["params"])):
            raise ValueError(self._describe_flattened_shards())
        if not group["use_muon"]:
            return
        for index, parameter in enumerate(group["params"], -len(group["params"])):
            if parameter.ndim < 2 or (parameter.ndim > 2 and not is_routed):
                name = type(self).__name__
                label = modules.get_parameter_labels(self.param_groups, self._module)[index]
                raise ValueError(
                    f"{name} only supports 2D parameters, but {label} has shape {tuple(parameter.shape)}; "
                    f"pass the model, as in {name}(model), so that AdamW takes what {name} cannot, or set "
                    "use_muon in the parameter's group"
                )

    def _describe_flattened_shards(self) -> str:
        return (
            f"{type(self).__name__} needs whole matrices, but got flattened shards, as FSDP1 and DeepSpeed "
            "create; use FSDP2 (fully_shard) or DDP"
        )

    @override
    def _check_can_step(self) -> None:
        super()._check_can_step()
        # DeepSpeed's ZeRO stages 1 and 2 replace each group's parameters by one vector.
        for group in self.param_groups:
            parameters = group["params"]
            if len(parameters) == 1 and parameters[0].ndim == 1 and group.get("use_muon") is not False:
                raise RuntimeError(self._describe_flattened_shards())

    @override
    def plan(self) -> PlanReport:
        """Return a report of the rule and the backend that update each parameter, and the reasons."""
        report = super().plan()
        roles = {} if self._module is None else routing.assign_roles(self._module)
        names = iter(modules.get_parameter_names(self.param_groups, self._module))
        routes = []
        for group in self.param_groups:
            use_muon = group.get("use_muon", self.defaults["use_muon"])
            for parameter in group["params"]:
                is_matrix = parameter.ndim >= 2 if use_muon is None else use_muon
                if parameter in roles and roles[parameter].use_muon == is_matrix:
                    reason = roles[parameter].value
                elif use_muon is None:
                    reason = "matrix" if is_matrix else "vector"
                else:
                    reason = f"its group has use_muon={use_muon}"
                rule_name = self._binding.rule.name if is_matrix else "adamw"
                routes.append(Route(str(next(names)), parameter.numel(), rule_name, reason))
        return PlanReport.from_assignments(report.placements, report.builds, routes)


# fmt: off
class Muon(_MatrixOptimizer, torch.optim.Muon):
    """Orthogonalized momentum for hidden matrices, and AdamW for the rest. See `talweg.rules.muon`.

    Given parameters, it has the defaults and the checkpoints of `torch.optim.Muon`. Given a module, it routes
    each parameter, and defaults to `ns_coefficients="polar_express"` and `adjust_lr_fn="match_rms_adamw"`.

    Args:
        params: A module; or matrices; or groups, whose key `use_muon` selects Muon (the default) or AdamW.
        lr: The learning rate.
        weight_decay: Each step multiplies the weights by 1 − lr·weight_decay.
        momentum: The decay of the momentum.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: One triple for every Newton-Schulz iteration, or "polar_express".
        eps: The lower bound of the norm by which a matrix is divided before the iterations.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: How the shape of a matrix scales `lr`: "match_rms_adamw", "original" or
            "spectral_unclamped".
        adamw_betas, adamw_eps: AdamW's `betas` and `eps`, for the groups with `use_muon=False`.
        maximize: Whether to maximize the objective.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or Muon cannot take a tensor that is given to it.
    """

    _binding = RuleBinding(rules.muon, _ADAMW_BETAS, _MUON_STATE_KEYS, allow_negative_lr=True)

    def __init__(
        self, params: Params, lr: Number = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: Coefficients = _TORCH_COEFFICIENTS, eps: float = 1e-7,
        ns_steps: int = 5, adjust_lr_fn: LearningRateAdjustment = None, *, adamw_betas: Pair = (0.9, 0.95),
        adamw_eps: float = 1e-8, maximize: bool = False, **options: Unpack[CommonOptions],
    ) -> None:
        if modules.resolve_module(params, options.get("module")) is not None:
            # The test is for identity, so that a caller can still ask for torch's values.
            ns_coefficients = "polar_express" if ns_coefficients is _TORCH_COEFFICIENTS else ns_coefficients
            adjust_lr_fn = adjust_lr_fn or "match_rms_adamw"
        super().__init__(params, collect_defaults(locals()) | {"use_muon": True}, **options)

    @override
    def _convert_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Add what torch's Muon does not save: AdamW's hyperparameters and the step count."""
        added_options = {key: self.defaults[key] for key in ("adamw_betas", "adamw_eps")}
        groups = [added_options | group for group in state_dict["param_groups"]]
        states = {
            index: {"step": 1} | state if "momentum_buffer" in state else state
            for index, state in state_dict["state"].items()
        }
        return state_dict | {"param_groups": groups, "state": states}


class NorMuon(_MatrixOptimizer):
    """Muon with an adaptive step size for each neuron, and AdamW for the rest. See `talweg.rules.normuon`.

    Args:
        params: A module; or matrices; or groups, whose key `use_muon` selects NorMuon (the default) or AdamW.
        lr: The learning rate.
        weight_decay: Each step multiplies the weights by 1 − lr·weight_decay.
        momentum: The decay of the momentum.
        beta2: The decay of each row's second moment.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: One triple for every Newton-Schulz iteration, or "polar_express".
        eps: The constant that is added to the denominator.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: How the shape of a matrix scales `lr`: "match_rms_adamw", "original" or
            "spectral_unclamped".
        adamw_betas, adamw_eps: AdamW's `betas` and `eps`, for the groups with `use_muon=False`.
        maximize: Whether to maximize the objective.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range, or NorMuon cannot take a tensor that is given to it.
    """

    _binding = RuleBinding(
        rules.normuon, _ADAMW_BETAS, _MUON_STATE_KEYS | {"v": "second_momentum_buffer"},
        allow_negative_lr=True,
    )

    def __init__(
        self, params: Params, lr: Number = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        beta2: float = 0.95, nesterov: bool = True, ns_coefficients: Coefficients = "polar_express",
        eps: float = 1e-10, ns_steps: int = 5, adjust_lr_fn: LearningRateAdjustment = "match_rms_adamw", *,
        adamw_betas: Pair = (0.9, 0.95), adamw_eps: float = 1e-8, maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()) | {"use_muon": True}, **options)


class SOAP(_MatrixOptimizer):
    """Adam in Shampoo's eigenbasis for hidden matrices, and AdamW for the rest. See `talweg.rules.soap`.

    Args:
        params: A module; or parameters, of which all but vectors take SOAP; or groups, whose key `use_muon`
            selects SOAP or AdamW.
        lr: The learning rate.
        betas, eps: These apply to SOAP and to AdamW.
        shampoo_beta: The decay of the preconditioner. By default, the second of `betas`.
        weight_decay: Each step multiplies the weights by 1 − lr·weight_decay.
        precondition_frequency: The number of steps between two refreshes of the eigenbasis.
        max_precondition_dim: A longer side of a matrix is not preconditioned. Such matrices move to groups of
            their own, with the key `sides`, or with `use_muon=False` if both sides are longer.
        maximize: Whether to maximize the objective.
        **options: See `talweg.optim.base.CommonOptions`.

    Raises:
        TypeError: If a keyword is unknown, or an argument has the wrong type.
        ValueError: If a hyperparameter is out of range.
    """

    _binding = RuleBinding(
        rules.soap, {"betas": ("beta1", "beta2")}, {"m": "exp_avg", "v": "exp_avg_sq"}, allow_negative_lr=True
    )

    def __init__(
        self, params: Params, lr: Number = 3e-3, betas: Pair = (0.95, 0.95),
        shampoo_beta: float | None = None, weight_decay: float = 1e-2, precondition_frequency: int = 10,
        max_precondition_dim: int = 10000, *, eps: float = 1e-8, maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, collect_defaults(locals()) | {"use_muon": None}, **options)

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1:] = routing.split_by_sides(self.param_groups[-1])
