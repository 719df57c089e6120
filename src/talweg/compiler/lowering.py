"""Tracing a rule on its buffers: decode them, apply the rule and its transforms, and encode the results."""

from typing import NamedTuple

import numpy as np

from talweg import ops
from talweg.compiler import transforms
from talweg.compiler.analysis import is_identity_at_zero_gradient, is_separable
from talweg.compiler.buffer import (
    EMA,
    EMA_STEP,
    GRADIENT,
    LOCAL_STEP,
    REMAINDER,
    RESULT,
    STEP,
    WEIGHT,
    BufferSpec,
    Lifetime,
    escape_state_name,
)
from talweg.compiler.materialization import materialize, rewrite_step
from talweg.compiler.schedule import StepGraph
from talweg.compiler.storage import (
    BlockFloat8Format,
    FloatFormat,
    SplitFloat32Format,
    StorageFormat,
    flush_subnormals,
)
from talweg.graph.integer_ops import generate_random_bits
from talweg.graph.node import EPSILON, ZERO, Node, SizeRef, as_float, make_leaf, topological_sort
from talweg.graph.op import Op
from talweg.graph.rule import DEFAULT_NDIM, Rule, StaticOptions
from talweg.graph.shape import SCALAR, Dim
from talweg.graph.state_kinds import StateKind

MAX_NDIM = 64
"""The limit of both NumPy and PyTorch."""
SIZE_BUFFERS = {
    BufferSpec(f"%size[{axis}]", "float64", SCALAR, lifetime=Lifetime.TEMPORARY): axis
    for axis in (None, *range(-MAX_NDIM, 0))
}
"""The temporaries that the engine fills with the size of an axis, or with the element count for None."""
_SIZE_BUFFERS_BY_AXIS = {axis: buffer for buffer, axis in SIZE_BUFFERS.items()}


class CompileKey(NamedTuple):
    """All that a compiled rule depends on.

    Attributes:
        state_dtype: The dtype of `Moment` and `Square` state, or "8bit".
        stores_step_count: Whether the state has a step count even if nothing needs one.
        ndim: The number of dimensions that the rule sees.
        sharded_dims: The dimensions along which the parameter is sharded.
        matrix_size: The (rows, columns) for which to apply `unroll_matrices`, if any.
    """

    rule: Rule
    options: StaticOptions
    weight_dtype: str = "float32"
    gradient_dtype: str = "float32"
    state_dtype: str = "float32"
    stores_step_count: bool = True
    ndim: int = DEFAULT_NDIM
    sharded_dims: frozenset[Dim] = frozenset()
    matrix_size: tuple[int, int] | None = None


class SparseSupport(NamedTuple):
    """Whether it is enough to update the entries that a sparse gradient lists.

    Attributes:
        is_separable: Whether those entries can at least be updated apart from the others.
        skip_if_zero: The state buffers, if an unlisted entry stays unchanged while all of them are zero.
    """

    on_first_step: bool
    on_later_steps: bool
    is_separable: bool
    skip_if_zero: tuple[BufferSpec, ...] = ()


class Lowering:
    """Builds the graphs of one `CompileKey`. Call its methods inside a trace context.

    Attributes:
        arguments: Each option as the rule sees it.
        state_precision: The dtype of full-precision state.
        state_formats: The format of each state of the rule that has a buffer per parameter.
    """

    def __init__(self, key: CompileKey) -> None:
        self._key = key
        self._rule = rule = key.rule
        self.arguments = rule.bind_arguments(key.options)
        self.state_precision = "float64" if key.weight_dtype == "float64" else "float32"
        # A float64 gradient may exceed the range of float32 until it has been clipped.
        clips_float64 = key.gradient_dtype == "float64" and self.arguments["max_grad_norm"]
        self._precision = "float64" if clips_float64 else self.state_precision

        updated_states = rule.get_variant(key.options, key.ndim).updated_states
        self._global_states = [name for name in updated_states if name in rule.global_inputs]
        self.state_formats = {
            name: self._select_format(name) for name in updated_states if name not in rule.global_inputs
        }
        self._weight_format = FloatFormat(WEIGHT, key.weight_dtype)
        if self.arguments["master_weights"] and key.weight_dtype == "bfloat16":
            self._weight_format = SplitFloat32Format(WEIGHT, key.weight_dtype, remainder_name=REMAINDER)
        self._step_buffer = BufferSpec(STEP if key.stores_step_count else LOCAL_STEP, "float64", SCALAR)
        self._ema_buffer = BufferSpec(EMA, self.state_precision)

        self._x = self._weight_format.load()
        self._g = BufferSpec(GRADIENT, key.gradient_dtype).load()
        self._t = self._step_buffer.load() + 1
        self._state = {name: state_format.load() for name, state_format in self.state_formats.items()}
        self._state |= {name: make_leaf(Op.INPUT, rule.global_inputs[name]) for name in self._global_states}
        self._predicate = transforms.has_finite_norm(self._g) if self.arguments["skip_nonfinite"] else None

    def _select_format(self, name: str) -> StorageFormat:
        kind = self._rule.states[name]
        buffer_name = escape_state_name(name)
        if not kind.is_compressible:
            return FloatFormat(buffer_name, self.state_precision if kind.shape else "float64", kind.shape)
        if self._key.state_dtype == "8bit":
            return BlockFloat8Format(buffer_name, is_signed=kind is StateKind.MOMENT)
        return FloatFormat(buffer_name, self._key.state_dtype)

    def build_step(self) -> tuple[StepGraph, SparseSupport]:
        """Trace the update of a parameter that has a gradient."""
        rule, arguments = self._rule, self.arguments
        options = {
            name: value for name, value in arguments.items() if name not in rule.declared_hyperparameters
        }
        new_x, new_state = transforms.apply_update(
            lambda x, g: rule.trace_step(x, g, self._state, self._t, arguments),
            self._x,
            self._g,
            options,
            arguments.get("lr"),
        )
        global_stores = {
            BufferSpec(escape_state_name(name), "float64", SCALAR): new_state[name]
            for name in self._global_states
        }
        outputs = {}
        if arguments["track_norms"]:
            outputs = transforms.compute_squared_norms(self._x, self._g, new_x)
        graph = self._create_graph("step", self._build_stores(new_x, new_state), outputs, global_stores)
        return graph, self._analyze_sparse_support(graph, new_x, new_state)

    def _build_stores(self, new_x: Node, new_state: dict[str, Node]) -> dict[BufferSpec, Node]:
        count_buffer = self._step_buffer._replace(name=STEP)
        step_count = count_buffer.load() + 1
        weight_bits = generate_random_bits(step_count, self._g, 0)
        new_x = _broadcast_for_encoding(new_x, self._weight_format)
        stores = self._weight_format.store(new_x, weight_bits)
        unrounded_stores = {self._weight_format.buffers[0]: new_x}
        for index, (name, state_format) in enumerate(self.state_formats.items(), 1):
            value = _broadcast_for_encoding(new_state[name], state_format)
            stores |= state_format.store_state(value, generate_random_bits(step_count, self._g, index))
            unrounded_stores[state_format.buffers[0]] = value
        if self.arguments["differentiable"]:  # no derivative passes through integer ops
            stores = unrounded_stores
        if self.arguments["ema_decay"]:
            stored_x = self._weight_format.round_value(new_x, weight_bits)
            eval_weights = self._rule.trace_eval_weights(stored_x, new_state, self._t, self.arguments)
            stores |= self._build_ema_stores(self._x, eval_weights)

        # A step count that is not required is kept only if the step reads it, or may be skipped.
        loaded = {node.attr for node in topological_sort([*stores.values(), new_x]) if node.op is Op.LOAD}
        if self._key.stores_step_count or self._predicate is not None:
            loaded.add(count_buffer)
        counters = {self._step_buffer: self._t, count_buffer: step_count}
        return {buffer: value for buffer, value in counters.items() if buffer in loaded} | stores

    def _build_ema_stores(self, initial_value: Node, eval_weights: Node) -> dict[BufferSpec, Node]:
        stores = {}
        decay = self.arguments["ema_decay"]
        if self.arguments["ema_warmup"]:
            count_buffer = BufferSpec(EMA_STEP, "float64", SCALAR)
            stores[count_buffer] = count_buffer.load() + 1
            decay = transforms.get_ema_decay(decay, stores[count_buffer])
        ema = transforms.read_ema(self._ema_buffer.load(), initial_value)
        new_ema = flush_subnormals(transforms.update_ema(ema, eval_weights, decay), self.state_precision)
        return stores | {self._ema_buffer: new_ema}

    def _analyze_sparse_support(
        self, graph: StepGraph, new_x: Node, new_state: dict[str, Node]
    ) -> SparseSupport:
        is_dense_only = self.arguments["ema_decay"] or self.arguments["track_norms"]
        if is_dense_only or any(buffer.is_per_block for buffer in graph.stores):
            return SparseSupport(False, False, False)
        updates = {self._x: new_x} | {old: new_state[name] for name, old in self._state.items()}
        if not is_separable(updates.values(), self._g):
            return SparseSupport(False, False, False)
        if self._rule.sparse:
            return SparseSupport(True, True, True)
        is_nonzero = ZERO != 0  # what `g != 0` simplifies to
        states = [old for old in self._state.values() if old.symbolic_shape]
        keeps_zero_state = is_identity_at_zero_gradient(updates, self._g, [is_nonzero], states)
        return SparseSupport(
            on_first_step=is_identity_at_zero_gradient(updates, self._g, [is_nonzero]),
            on_later_steps=is_identity_at_zero_gradient(updates, self._g, [is_nonzero, self._t == 1]),
            is_separable=True,
            skip_if_zero=tuple(old.attr for old in states if keeps_zero_state),
        )

    def build_ema_step(self) -> StepGraph:
        """Trace the update of a parameter that has no gradient: only its EMA advances."""
        return self._create_graph("ema", self._build_ema_stores(self._x, self._load_eval_weights()))

    def build_eval_weights(self, has_ema: bool) -> StepGraph:
        """Trace the evaluation weights, which are stored in `RESULT`."""
        value = self._load_eval_weights()
        if has_ema:
            value = transforms.read_ema(self._ema_buffer.load(), value)
        stores = {BufferSpec(RESULT, self.state_precision): value}
        return self._resolve_leaves(StepGraph("eval_weights", self.state_precision, stores))

    def _load_eval_weights(self) -> Node:
        if not self._rule.eval_weights_function:
            return self._x
        step_count = self._step_buffer.load()
        value = self._rule.trace_eval_weights(self._x, self._state, step_count, self.arguments)
        self._rule.validate_eval_weights(value)
        return ops.where(step_count == 0, self._x, value)  # state that no step has written means nothing

    def _create_graph(
        self,
        purpose: str,
        stores: dict[BufferSpec, Node],
        outputs: dict[str, Node] | None = None,
        global_stores: dict[BufferSpec, Node] | None = None,
    ) -> StepGraph:
        name = f"{self._rule.name}_{purpose}"
        graph = StepGraph(name, self._precision, stores, outputs or {}, global_stores or {}, self._predicate)
        return self._resolve_leaves(graph)

    def _resolve_leaves(self, graph: StepGraph) -> StepGraph:
        """Replace machine epsilon by its value, and each size by its buffer."""

        def visit(node: Node) -> Node:
            if node is EPSILON:
                return as_float(float(np.finfo(self.state_precision).eps))
            if isinstance(node.attr, SizeRef):
                return _SIZE_BUFFERS_BY_AXIS[node.attr.axis].load()
            return node

        return rewrite_step(graph, visit)


def _broadcast_for_encoding(value: Node, storage: StorageFormat) -> Node:
    """Expand a per-row or per-column `value` if `storage` encodes it with ints, which no temporary holds."""
    has_int_encoding = storage.buffers[0].dtype not in ("float32", "float64")
    is_broadcast = value.symbolic_shape not in (SCALAR, storage.shape)
    return materialize(value, storage.shape) if has_int_encoding and is_broadcast else value
