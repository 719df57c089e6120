"""Computing the evaluation weights, and swapping them with the training weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from talweg.backends.interface import Array, RuntimeInputs
from talweg.compiler.buffer import EMA, RESULT, WEIGHT
from talweg.compiler.compile import compile_eval_weights
from talweg.engine.array_adapter import ArrayAdapter
from talweg.engine.context import PlanContext
from talweg.engine.entries import ParameterEntry
from talweg.engine.interrupts import defer_interrupts
from talweg.engine.single_tensor import bind_single_tensor, select_backend


class EvalWeightsKernel(NamedTuple):
    """Writes one parameter's evaluation weights to `arrays[RESULT]`, each time that `run` is called."""

    arrays: dict[str, Array]
    run: Callable[[RuntimeInputs], object]


def bind_eval_weights(
    entry: ParameterEntry, state: Mapping[str, Any], context: PlanContext, is_reused: bool
) -> EvalWeightsKernel | None:
    """Return the kernel for a converted `state`, or None if the weight itself is what to evaluate."""
    compiled_rule, adapter = entry.spec.dispatch.compiled_rule, context.adapter
    if EMA not in state and not compiled_rule.key.rule.eval_weights_function:
        return None
    kernel = compile_eval_weights(compiled_rule.key, has_ema=EMA in state)
    template = context.state_manager.create_template(entry)
    result = adapter.create_zeros_like(template, compiled_rule.state_precision)
    arrays = {buffer.name: state.get(context.state_manager.get_key(buffer.name)) for buffer in kernel.buffers}
    arrays |= {RESULT: result, WEIGHT: entry.weight}
    layout = adapter.get_layout(result)
    backend = select_backend(kernel, arrays, layout, adapter, is_reused)
    group_offset = context.inputs.get_group_offset(entry.group_index)
    run_kernel = bind_single_tensor(kernel, arrays, layout, adapter, backend, group_offset)
    return EvalWeightsKernel(arrays, run_kernel)


class WeightSwap:
    """Puts other values in place of the weights, and restores the weights.

    Attributes:
        training_weights: Inside `swap_weights`, each weight that was changed, with a copy of its value.
    """

    def __init__(self, adapter: ArrayAdapter) -> None:
        self._adapter = adapter
        self.training_weights: list[tuple[Array, Array]] | None = None

    def replace_weights(self, replacements: Iterable[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        """Write each (weight, value) of `replacements`, and return each weight with a copy of its old value.

        Call it inside `defer_interrupts`, and store the result before leaving that.
        """
        adapter = self._adapter
        pending = list(replacements)
        with adapter.use_execution_context():
            # Every copy is taken before the first write, because weights may share memory.
            copies = [
                (weight, adapter.copy_like(weight, weight, adapter.get_layout(weight).dtype))
                for weight, _ in pending
            ]
        try:
            self.write_weights(pending)
        except BaseException:
            self.write_weights(copies)
            raise
        return copies

    def write_weights(self, replacements: Iterable[tuple[Array, Array]]) -> None:
        """Write each (weight, value) of `replacements`."""
        with defer_interrupts(), self._adapter.use_execution_context():
            for weight, value in replacements:
                self._adapter.write(weight, value)

    @contextmanager
    def swap_weights(self, replacements: Iterable[tuple[Array, Array]]) -> Iterator[None]:
        """Replace the weights for the duration of a block. They are restored even after Ctrl-C."""
        try:
            with defer_interrupts():
                self.training_weights = self.replace_weights(replacements)
            yield
        finally:
            with defer_interrupts():
                self.write_weights(self.training_weights or ())
                self.training_weights = None
