"""Switching a model between its training weights and its evaluation weights.

The evaluation weights are the EMA, or else the result of the rule's `reports` function. `eval_weights()`
switches for one block. `eval()` switches until `train()`, and keeps the training weights in the optimizer's
state so that a checkpoint from either mode resumes exactly.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from talweg.compiler.buffer import EMA
from talweg.engine.engine import Engine
from talweg.engine.interrupts import defer_interrupts
from talweg.engine.param_groups import Group, RuleBinding
from talweg.engine.state import State, States
from talweg.optim import owners, torch_internals
from talweg.optim.adapter import TorchAdapter
from talweg.optim.buffer_ema import BufferEma
from talweg.optim.running_statistics import RunningStatisticsCheck

TRAIN_MODE_KEY = "train_mode"
"""The group key that is false in eval mode. In train mode, only ScheduleFreeAdamW's groups have it."""

TRAIN_WEIGHTS_KEY = "train_weights"
"""The state key that holds a tensor's training values in eval mode."""

_ADAPTER = TorchAdapter()


def is_in_eval_mode(groups: Sequence[Group]) -> bool:
    return bool(groups) and not groups[0].get(TRAIN_MODE_KEY, True)


class EvalWeightsOptimizer(Optimizer):
    """The methods of `RuleOptimizer` that deal with evaluation weights."""

    _binding: ClassVar[RuleBinding]
    _engine: Engine
    _module: nn.Module | None
    _buffer_ema: BufferEma
    _owners: owners.ParameterOwners
    _statistics_check: RunningStatisticsCheck

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Give the parameters and averaged buffers their evaluation values for the duration of the block.

        On exit they are restored exactly. In eval mode this does nothing. Under ZeRO, every rank must enter.

        Raises:
            RuntimeError: if the model has running statistics that the EMA could not average because the
                optimizer was not given the module, or if the block is nested.
        """
        if is_in_eval_mode(self.param_groups):
            yield
            return
        swaps = self._prepare_swap()
        with ExitStack() as stack:
            with defer_interrupts():
                stack.callback(self._owners.synchronize, self.param_groups)
                for engine, states in swaps:
                    stack.enter_context(engine.swap_eval_weights(states))
                self._owners.synchronize(self.param_groups)
            try:
                self._statistics_check.start_evaluation(self._engine.swapped_weights)
                yield
                self._statistics_check.finish_evaluation()
            finally:
                with defer_interrupts():
                    stack.close()

    def eval_state_dict(self) -> dict[str, Any]:
        """Return a copy of the module's state dict that holds the evaluation weights and buffers.

        Unlike a `state_dict()` taken inside `eval_weights()`, it shares no memory with the module.

        Raises:
            RuntimeError: if the optimizer was not given the module.
        """
        if self._module is None:
            raise RuntimeError(
                "eval_state_dict() needs the module; pass the module to the optimizer in place of its "
                "parameters, or pass module=model"
            )
        with ExitStack() as stack:
            if not self._engine.is_evaluating:
                stack.enter_context(self.eval_weights())
            self._statistics_check.finish_evaluation()
            return copy.deepcopy(self._module.state_dict())

    @torch_internals.disable_compile
    def eval(self) -> None:
        """Give the parameters and averaged buffers their evaluation values until `train()` is called.

        This does nothing for an optimizer without evaluation weights. Under ZeRO, every rank must call it.

        Raises:
            RuntimeError: as `eval_weights()` does.
        """
        if is_in_eval_mode(self.param_groups) or self._engine.is_evaluating or not self._has_eval_weights():
            return
        swaps = self._prepare_swap()
        with defer_interrupts():
            for engine, states in swaps:
                for tensor, training_values in engine.install_eval_weights(states):
                    states[tensor][TRAIN_WEIGHTS_KEY] = training_values
                self._set_train_mode(False)
            self._owners.synchronize(self.param_groups)
        self._statistics_check.start_evaluation(
            (weight, self.state[weight][TRAIN_WEIGHTS_KEY])
            for weight in self._engine.weights
            if TRAIN_WEIGHTS_KEY in self.state.get(weight, ())
        )

    @torch_internals.disable_compile
    def train(self) -> None:
        """Restore the training weights. An element that was changed in eval mode keeps its new value.

        Raises:
            RuntimeError: inside `eval_weights()`.
        """
        self._engine.check_not_evaluating("call train()")
        if not is_in_eval_mode(self.param_groups):
            return
        self._engine.sync_param_groups(self.param_groups)
        self._buffer_ema.bind_existing(self.state)
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        with defer_interrupts(), torch.inference_mode(False), torch.no_grad():
            for engine, states in self._get_engines():
                self._restore_training_weights(engine, states, groups)
            self._set_train_mode(True)
            self._owners.synchronize(self.param_groups)
        self._statistics_check.finish_evaluation()

    def _get_engines(self) -> list[tuple[Engine, States]]:
        return [(self._engine, self.state), (self._buffer_ema.engine, self._buffer_ema.states)]

    def _has_ema(self) -> bool:
        return any(isinstance(state, dict) and EMA in state for state in self.state.values())

    def _has_eval_weights(self) -> bool:
        if self._binding.rule.eval_weights_function is not None:
            return True
        return any(group.get("ema_decay") is not None for group in self.param_groups) or self._has_ema()

    def _prepare_swap(self) -> list[tuple[Engine, States]]:
        """Check that the evaluation weights are complete, and return each engine with its states."""
        self._engine.check_not_evaluating("enter eval_weights() again")
        if self._module is None and self._has_ema():
            self._owners.check_no_running_statistics(self.param_groups)
        self._engine.sync_param_groups(self.param_groups)
        self._buffer_ema.bind_existing(self.state)
        return self._get_engines()

    def _set_train_mode(self, is_training: bool) -> None:
        # ZeRO overwrites the values in these groups with those in its own.
        for group in (*self.param_groups, *self._owners.get_zero_groups()):
            if is_training and TRAIN_MODE_KEY not in self.defaults:
                group.pop(TRAIN_MODE_KEY, None)
            else:
                group[TRAIN_MODE_KEY] = is_training

    def _restore_training_weights(self, engine: Engine, states: States, groups: dict[Tensor, Group]) -> None:
        current_values = {tensor: tensor.clone() for tensor in engine.weights if states.get(tensor)}
        training_values = {
            # A loaded tensor may be sharded differently from the parameter.
            tensor: _ADAPTER.copy_like(
                tensor, states[tensor][TRAIN_WEIGHTS_KEY], _ADAPTER.get_layout(tensor).dtype
            )
            for tensor in current_values
            if TRAIN_WEIGHTS_KEY in states[tensor]
        }
        engine.restore_weights(list(training_values.items()))
        restored_tensors = set(training_values)
        del training_values
        for tensor in restored_tensors:
            del states[tensor][TRAIN_WEIGHTS_KEY]

        # Recomputing the evaluation weights shows which elements were changed in eval mode.
        for tensor, eval_values in zip(engine.weights, engine.compute_eval_weights(states)):
            state = states.get(tensor)
            group = groups.get(tensor, {})
            if state is None or eval_values is None or not _can_detect_changes(tensor, group, state):
                continue
            current = current_values.pop(tensor)
            is_changed = torch_internals.map_local_shards(torch.ne, current, eval_values.to(tensor.dtype))
            new_values = self._derive_training_weights(tensor, current, eval_values, state, group)
            if tensor in restored_tensors:
                new_values = torch.where(is_changed, new_values, tensor)
            tensor.copy_(new_values)
            if EMA in state:
                state[EMA].copy_(torch.where(is_changed, current, state[EMA]))

    def _derive_training_weights(
        self, tensor: Tensor, current: Tensor, eval_values: Tensor, state: State, group: Group
    ) -> Tensor:
        """Return training weights for the case that `current` replaces the evaluation weights.

        Args:
            tensor: holds the previous training weights.
            eval_values: the previous evaluation weights.
        """
        return current if EMA in state else current + (tensor - eval_values)


def _can_detect_changes(tensor: Tensor, group: Group, state: State) -> bool:
    # The mode is None if the weights hold an EMA from a distributed checkpoint. That EMA may not be loaded.
    lacks_ema = group.get(TRAIN_MODE_KEY, False) is None and EMA not in state
    return tensor.layout == torch.strided and not lacks_ema
