"""Saving, loading and pickling an optimizer."""

import copy
from collections import defaultdict
from typing import Any, ClassVar

from torch.optim import Optimizer

from talweg.compiler.buffer import EMA
from talweg.engine.engine import Engine
from talweg.optim import checkpoints, distributed_checkpoint, state_dtypes, torch_internals
from talweg.optim.evaluation import EvalWeightsOptimizer, is_in_eval_mode
from talweg.optim.owners import ParameterOwners


class SerializableOptimizer(EvalWeightsOptimizer):
    """The methods of `RuleOptimizer` that deal with state dicts and pickles."""

    _checkpoint_invariant_options: ClassVar[tuple[str, ...]] = ()
    """Options whose values must be equal in the optimizer and in a loaded state dict."""

    _norm_group: Any
    _is_only_allocated: bool

    def _create_engine(self) -> Engine:
        raise NotImplementedError

    def _reset_caches(self) -> None:
        raise NotImplementedError

    def _uses_default_step(self) -> bool:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the parameter groups, in torch.optim's format.

        Raises:
            RuntimeError: Inside `eval_weights()`.
        """
        self._engine.check_not_evaluating("save the optimizer's state")
        with self.register_state_dict_post_hook(SerializableOptimizer._finalize_state_dict, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def _finalize_state_dict(self, state_dict: dict[str, Any]) -> None:
        dcp_options = torch_internals.get_distributed_checkpoint_options()
        is_flattened = dcp_options is not None and dcp_options.flatten_optimizer_state_dict
        checkpoints.finalize_state_dict(state_dict, self._engine, use_live_keys=is_flattened)
        if dcp_options is not None and (self._is_only_allocated or is_in_eval_mode(self.param_groups)):
            rule_keys = self._engine.rule_state_keys if self._binding.rule.eval_weights_function else []
            distributed_checkpoint.pack_training_weights(state_dict, self, rule_keys, dcp_options)
        if self.param_groups[0].get("skip_nonfinite"):
            # A flattened distributed checkpoint restores only the keys that the live group has.
            for group in (
                self.param_groups[0],
                state_dict["param_groups"][0],
                *self._owners.get_zero_groups()[:1],
            ):
                group[checkpoints.SKIPPED_STEPS_KEY] = self._engine.skipped_step_count

    @torch_internals.disable_compile
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of talweg's or torch's state dict. If it is incompatible, raise and change nothing.

        Under `preserve_state_dtype_on_load(False)`, moments are cast to the weights' dtype where that is a
        valid state format. Under `preserve_state_dtype_on_load()`, narrower moments set the group's
        `state_dtype`.

        Args:
            state_dict: A result of `state_dict()`. Its hyperparameters replace this optimizer's, but the
                common options are unchanged.

        Raises:
            ValueError: If the groups, the shapes, the rule, or `form`, `eps_inside` or `lr_inside` differ.
            RuntimeError: Inside `eval_weights()`.
        """
        self._engine.check_not_evaluating("load a state")
        state_dict = copy.copy(state_dict)
        pre_hooks, post_hooks = torch_internals.get_load_hooks(self)
        for hook in pre_hooks:
            state_dict = hook(self, state_dict) or state_dict
        checkpoints.check_is_optimizer_state_dict(state_dict)
        state_dict = self._convert_state_dict(state_dict)
        saved_groups = list(state_dict["param_groups"])
        groups = checkpoints.merge_groups(
            self._binding, self._checkpoint_invariant_options, self.param_groups, saved_groups
        )
        states = checkpoints.map_states_to_parameters(state_dict, groups)
        engine = self._create_engine()
        distributed_checkpoint.unpack_training_weights(states, groups, [*engine.rule_state_keys, EMA])
        engine.sync_param_groups(groups)
        if self._uses_default_step():  # an overriding step may store any key
            checkpoints.validate_state_keys(states, engine, groups)
        loaded_states = states | state_dtypes.load_states(engine, groups, states)
        copies = map(checkpoints.copy_remaining_entries, loaded_states.values(), states.values())
        state = defaultdict(dict, zip(states, copies))
        checkpoints.load_into_tensor_hyperparameters(self.param_groups, groups)
        skipped_step_count = saved_groups[0].get(checkpoints.SKIPPED_STEPS_KEY, 0)
        self.__setstate__(
            {"state": state, "param_groups": groups, checkpoints.SKIPPED_STEPS_KEY: skipped_step_count}
        )
        for hook in post_hooks:
            hook(self)

    def _finish_zero_load(self, zero: Optimizer) -> None:
        """Complete a load by ZeRO, which writes to `state` without calling `load_state_dict`."""
        self._reset_caches()
        self._engine.skipped_step_count = zero.param_groups[0].get(checkpoints.SKIPPED_STEPS_KEY, 0)

    def _convert_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Return `state_dict` in this class's format. Override this to load another library's format."""
        return state_dict

    def __getstate__(self) -> dict[str, Any]:
        self._engine.check_not_evaluating("copy the optimizer")
        attributes = {
            "_module": self._module,
            "_norm_group": self._norm_group,
            checkpoints.SKIPPED_STEPS_KEY: self._engine.skipped_step_count,
        }
        return super().__getstate__() | attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self._norm_group = state.get("_norm_group", vars(self).get("_norm_group"))
        self._module = state.get("_module", vars(self).get("_module"))
        skipped_step_count = state.pop(checkpoints.SKIPPED_STEPS_KEY, 0)
        self._owners = vars(self).get("_owners") or ParameterOwners()
        Optimizer.__setstate__(self, state)
        self._reset_caches()
        self._engine.skipped_step_count = skipped_step_count
