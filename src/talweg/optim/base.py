"""The base class that implements the `torch.optim.Optimizer` interface on top of the engine.

This module has its constructor and its step. It inherits the other methods from `groups`, `serialization`
and `evaluation`.
"""

import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from talweg.engine.engine import Engine, Norms
from talweg.engine.report import PlanReport
from talweg.engine.state import States
from talweg.graph.hyperparameters import COMMON_OPTIONS, format_suggestion
from talweg.optim import backward, checkpoints, modules, torch_internals
from talweg.optim.adapter import TorchAdapter
from talweg.optim.assigned_state import AssignedState
from talweg.optim.buffer_ema import BufferEma
from talweg.optim.distributed import check_norm_group
from talweg.optim.evaluation import TRAIN_MODE_KEY, is_in_eval_mode
from talweg.optim.groups import ParamGroupsOptimizer
from talweg.optim.owners import ParameterOwners
from talweg.optim.running_statistics import RunningStatisticsCheck
from talweg.optim.serialization import SerializableOptimizer
from talweg.optim.validation import check_group

type Params = ParamsT | nn.Module

_get_grad = attrgetter("grad")


class CommonOptions(TypedDict, total=False):
    """Keyword arguments that every optimizer class accepts in addition to torch's.

    Attributes:
        module: The module that owns the parameters, if it is not the first argument.
        max_grad_norm: The limit of the global gradient norm. Gradients are scaled by min(1, max_grad_norm /
            (norm + 1e-6)).
        skip_nonfinite: Whether to skip a step whose squared gradient norm is NaN or infinite in float64.
        norm_group: The process group whose ranks hold different parameters, or "local" if they hold replicas.
        ema_decay: The decay of an exponential moving average (EMA) of the weights.
        ema_warmup: Whether to limit the decay of the EMA's update k to 1 − k^(−2/3).
        track_norms: Whether to measure the norms that `get_norms()` returns.
        cautious_weight_decay: Whether to decay only the weights that the update also moves toward zero.
        state_dtype: The storage of the moments: float32, bfloat16 or "8bit".
        master_weights: Whether to keep float32 precision for bfloat16 weights.
        backend: The backend to use. With any value but "auto", an unsupported device raises ValueError.
    """

    module: nn.Module | None
    max_grad_norm: float | None
    skip_nonfinite: bool
    norm_group: Any
    ema_decay: float | None
    ema_warmup: bool
    track_norms: bool
    cautious_weight_decay: bool
    state_dtype: torch.dtype | Literal["8bit"] | None
    master_weights: bool
    backend: Literal["auto", "llvm", "triton", "eager"]


class RuleOptimizer(ParamGroupsOptimizer, SerializableOptimizer):
    """The base class of talweg's optimizers: a `torch.optim.Optimizer` whose step is a compiled rule.

    Args:
        params: A module, or parameters or parameter groups as in torch.optim.
        defaults: The default values of every parameter group.
        options: Common options, and rule options that torch lacks. Only non-default values are stored in the
            groups, so that state dicts have torch's keys. `module` names the module that owns `params`.
    """

    def __init__(self, params: Params, defaults: dict[str, Any], /, **options: Any) -> None:
        self._module = modules.resolve_module(params, options.pop("module", None))
        self._norm_group = options.pop("norm_group", None)
        if self._norm_group is None and modules.is_replicated(self._module):
            self._norm_group = "local"
        check_norm_group(self._norm_group)
        accepted_names = [*COMMON_OPTIONS, *self._checkpoint_invariant_options]
        for name, value in options.items():
            if name not in accepted_names:
                hint = format_suggestion(
                    name, dict.fromkeys([*defaults, *accepted_names, *checkpoints.OPTIMIZER_WIDE_KEYS])
                )
                raise TypeError(
                    f"{type(self).__name__}() got an unexpected keyword argument {name!r}; {hint}"
                )
            if torch.is_tensor(value) or value != self._binding.rule.all_options[name].default:
                defaults[name] = value
        self._convert_tuple_options(defaults)
        check_group(self._binding, defaults)
        self.defaults = defaults
        zero = torch_internals.get_constructing_zero_optimizer()
        self._owners = ParameterOwners(zero)
        if zero is not None:
            zero.register_load_state_dict_post_hook(self._finish_zero_load)
        # A subclass may also inherit from its torch.optim counterpart, whose constructor must not run.
        Optimizer.__init__(self, self._resolve_params(params), defaults)
        self._reset_caches()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        step = vars(cls).get("step")
        if getattr(step, "__wrapped__", None) is RuleOptimizer.step:
            # functools.wraps copied the `hooked` flag, but an overriding step needs torch's hook wrapper.
            vars(step).pop("hooked", None)

    def _uses_default_step(self) -> bool:
        return type(self).step is RuleOptimizer.step

    def _create_engine(self) -> Engine:
        get_labels = functools.partial(modules.get_parameter_labels, module=self._module)
        return Engine(self._binding, TorchAdapter(self._norm_group), get_labels, self.defaults)

    def _reset_caches(self) -> None:
        self._engine = self._create_engine()
        self._bind_module()
        self._previous_state = vars(self).get("state")
        self._steady_state: States | None = None
        self._assigned_state: AssignedState | None = None
        self._is_only_allocated = False  # whether `get_state_dict` created the state and no step followed

    def _bind_module(self) -> None:
        self._buffer_ema = BufferEma(self._module)
        has_own_eval_weights = self._binding.rule.eval_weights_function is not None
        self._statistics_check = RunningStatisticsCheck(self._module if has_own_eval_weights else None)

    def set_default_module(self, module: nn.Module) -> None:
        """Use `module` for parameter names and buffers, unless the constructor received a module."""
        if self._module is None:
            self._module = module
            self._bind_module()
            self._steady_state = None

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...
    @torch_internals.disable_compile
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Call the closure, if given, and update every parameter that has a gradient.

        Args:
            closure: A function that computes the loss and the gradients.

        Returns:
            The result of `closure`, or None.

        Raises:
            ValueError: If a hyperparameter, parameter, gradient or state is invalid. No weight has then
                changed.
            RuntimeError: In eval mode, or inside `eval_weights()`.
        """
        # torch's hook wrapper takes longer than a small model's step. An overriding step is already wrapped.
        if (
            torch_internals.has_step_hooks(self) or torch_internals.is_profiling()
        ) and self._uses_default_step():
            return _step_with_hooks(self, *args, **kwargs)
        return self._take_step(*args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]

    def _take_step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            self._check_can_step()
            with torch.enable_grad():
                loss = closure()
        engine = self._engine
        groups = self.param_groups
        if self.state is self._steady_state and groups:
            # The allocation step of `get_state_dict` has a learning rate of 0.
            lr = groups[0].get("lr")
            if type(lr) is float and lr and groups[0].get(TRAIN_MODE_KEY, True):
                engine.step(self.state, list(map(_get_grad, engine.sync_param_groups(groups))))
                return loss
        self._take_general_step()
        return loss

    def _take_general_step(self) -> None:
        """Step with every check and follow-up, and set `_steady_state` if later steps need none of them."""
        self._check_can_step()
        engine = self._engine
        groups = self.param_groups
        self._steady_state = None
        if self._owners.has_zero:
            self._clear_optimizer_wide_entries(groups)
        gradients = list(map(_get_grad, engine.sync_param_groups(groups)))
        lr = groups[0].get("lr") if groups else None
        self._is_only_allocated = (type(lr) is not float or not lr) and torch_internals.is_allocation_step()
        if self._is_only_allocated:
            engine.allocate_states(self.state, gradients=gradients)
            self._buffer_ema.allocate(groups, self.state)
            return
        if self.state is not self._previous_state:
            self._previous_state = self.state
            self._assigned_state = AssignedState(self.state)
        engine.step(self.state, gradients)
        if self._assigned_state is not None and not self._assigned_state.write_back(engine):
            self._assigned_state = None
        if self._buffer_ema.is_active:
            self._buffer_ema.update(groups, self.state, engine.skip_condition)
        elif self._assigned_state is None and not self._owners.has_zero:
            has_own_check = type(self)._check_can_step is not RuleOptimizer._check_can_step
            self._steady_state = None if has_own_check else self.state

    def _check_can_step(self) -> None:
        """Raise RuntimeError if the parameters do not hold the training weights."""
        self._engine.check_not_evaluating("step")
        if is_in_eval_mode(self.param_groups):
            raise RuntimeError("cannot step in eval mode: call optimizer.train() before the forward pass")

    @torch_internals.disable_compile
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of all parameters.

        Args:
            set_to_none: Whether to free the gradients instead of filling them with zeros.
        """
        if not set_to_none or torch_internals.is_profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    @torch_internals.disable_compile
    def backward_step(self, loss: Tensor) -> None:
        """Run `loss.backward(); step(); zero_grad()`, freeing each gradient as soon as it is complete.

        Args:
            loss: The scalar to differentiate.

        Raises:
            RuntimeError: With clipping, skipping, a rule with a global sum, or several processes; and as
                `step` does.
        """
        self._check_can_step()
        backward.check_supported(self._engine, self.param_groups)
        if torch_internals.has_step_hooks(self) or not self._uses_default_step():
            # A hook or an overriding step may read every gradient.
            loss.backward()
            self.step()
            self.zero_grad()
        else:
            backward.run_backward_step(loss, self._engine, self.param_groups, self.state)
            if self._buffer_ema.is_active:
                self._buffer_ema.update(self.param_groups, self.state)
            self._is_only_allocated = False
            torch_internals.mark_step_called(self)

    def plan(self) -> PlanReport:
        """Report which backend updates each parameter, and why.

        Returns:
            A printable `talweg.engine.report.PlanReport`.
        """
        weights = self._engine.sync_param_groups(self.param_groups)
        return self._engine.describe(self.state, list(map(_get_grad, weights)))

    def get_norms(self) -> dict[str | int, Norms]:
        """Return the `gradient`, `update` and `weight` norms of each parameter that the last step updated.

        Returns:
            The norms by parameter name. A parameter without a name is keyed by its index.

        Raises:
            RuntimeError: without `track_norms=True`.
        """
        self._engine.sync_param_groups(self.param_groups)
        names = modules.get_parameter_names(self.param_groups, self._module)
        return {name: norms for name, norms in zip(names, self._engine.get_norms()) if norms is not None}

    def decode_state(self) -> None:
        """Store 8-bit state as float32 until the next step, so that other code can slice or edit it."""
        for parameter in self._engine.sync_param_groups(self.param_groups):
            state = self.state.get(parameter, {})
            for key in self._engine.get_8bit_keys(state):
                decoded_state = self._engine.decode_8bit_state(state, key, "float32")
                state.clear()
                state.update(decoded_state)

    @property
    def grad_norm(self) -> float | None:
        """The gradient norm of the last step before clipping, or None without clipping or skipping."""
        return self._engine.grad_norm

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped."""
        return self._engine.skipped_step_count


_step_with_hooks = Optimizer.profile_hook_step(RuleOptimizer._take_step)
RuleOptimizer.step.__signature__ = inspect.signature(RuleOptimizer._take_step)  # type: ignore[attr-defined]
