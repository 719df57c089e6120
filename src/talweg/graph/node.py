"""The traced value that a rule computes with, and the functions that build and traverse graphs."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from talweg.graph.context import get_context
from talweg.graph.errors import RuleError
from talweg.graph.op import INT_BIT_COUNTS, Op, ScalarType, infer_dtype, infer_shape
from talweg.graph.shape import ELEMENT, SCALAR, Dim, Shape, broadcast_shapes

type Operand = Node | float

OPS_HINT = "use talweg.ops (sqrt, abs, sign, minimum, maximum, where, exp, log, sum, mean, norm)"


class InputRef(NamedTuple):
    """The run-time number that an `INPUT` node reads.

    Attributes:
        input_index: Its index among the hyperparameters of a group, or among the global inputs.
        is_global: Whether all groups share it.
        is_optional: Whether it is traced only when switched on, so that `if` may test it.
    """

    name: str
    input_index: int
    is_global: bool = False
    is_optional: bool = False


class SizeRef(NamedTuple):
    """Stands for the buffer that holds the size of one dimension, or the element count if `axis` is None."""

    axis: int | None


def _define_operator(op: Op, is_reflected: bool = False) -> Callable[[Node, Operand], Node]:
    def method(self: Node, other: Operand) -> Node:
        left, right = promote_operands(self, other)
        return make_node(op, right, left) if is_reflected else make_node(op, left, right)

    return method


def _define_bitwise_operator(op: Op) -> Callable[[Node, Operand], Node]:
    def method(self: Node, other: Operand) -> Node:
        if self.dtype in INT_BIT_COUNTS:
            return make_node(op, *promote_operands(self, other))
        return make_node(op, as_bool(self), as_bool(other))

    return method


class Node:
    """A value inside a rule: a weight, gradient, state or hyperparameter, or a formula of them.

    It supports arithmetic, comparisons, `&`, `|`, `~` and `@`. Equal formulas are the same object.
    """

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "symbolic_shape")
    __array_ufunc__ = None  # makes `np.float64(2) * node` call __rmul__

    def __init__(self, op: Op, args: tuple[Node, ...], attr: Any, dtype: ScalarType, shape: Shape) -> None:
        self.op = op
        self.args = args
        self.attr = attr
        self.dtype = dtype
        self.symbolic_shape = shape

    @property
    def ndim(self) -> int:
        """The number of dimensions. It is known when the rule is traced, so `if` may test it."""
        return get_context().read_ndim() if self.symbolic_shape else 0

    @property
    def shape(self) -> tuple[Node, ...]:
        """The size of each dimension, as run-time values. Under sharding they are the global sizes."""
        leading_sizes = [make_size(axis) for axis in range(-self.ndim, -2)]
        last_sizes = [get_dim_size(dim) for dim in self.symbolic_shape[max(0, 2 - self.ndim) :]]
        return (*leading_sizes, *last_sizes)

    @property
    def size(self) -> Node:
        """The number of elements, as a run-time value."""
        if self.symbolic_shape == ELEMENT:
            return make_size(None)
        count = as_float(1)
        for size in self.shape:
            count = count * size
        return count

    @property
    def T(self) -> Node:
        """The value with its last two dimensions swapped."""
        return self.args[0] if self.op is Op.TRANSPOSE else make_matrix_node(Op.TRANSPOSE, self)

    __add__ = __radd__ = _define_operator(Op.ADD)
    __mul__ = __rmul__ = _define_operator(Op.MUL)
    __sub__ = _define_operator(Op.SUB)
    __rsub__ = _define_operator(Op.SUB, is_reflected=True)
    __lt__ = _define_operator(Op.LT)
    __gt__ = _define_operator(Op.LT, is_reflected=True)
    __le__ = _define_operator(Op.LE)
    __ge__ = _define_operator(Op.LE, is_reflected=True)
    __and__ = __rand__ = _define_bitwise_operator(Op.AND)
    __or__ = __ror__ = _define_bitwise_operator(Op.OR)
    __xor__ = __rxor__ = _define_bitwise_operator(Op.XOR)
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Node:  # type: ignore[override]
        return make_node(Op.EQ, *promote_operands(self, other))

    def __ne__(self, other: Operand) -> Node:  # type: ignore[override]
        return make_node(Op.NE, *promote_operands(self, other))

    def __truediv__(self, other: Operand) -> Node:
        dividend, divisor = as_float(self), as_float(other)
        if broadcast_shapes(dividend.symbolic_shape, divisor.symbolic_shape) != divisor.symbolic_shape:
            return dividend * (1 / divisor)  # one division per tensor or row, not one per element
        return make_node(Op.DIV, dividend, divisor)

    def __rtruediv__(self, other: Operand) -> Node:
        return as_float(other) / self

    def __mod__(self, other: Operand) -> Node:
        dividend, divisor = as_float(self), as_float(other)
        return dividend - divisor * make_node(Op.FLOOR, make_node(Op.DIV, dividend, divisor))

    def __pow__(self, other: Operand) -> Node:
        base, exponent = as_float(self), as_float(other)
        if exponent.op is Op.CONST and exponent.attr == 0.5:
            return make_node(Op.SQRT, base)
        if exponent.op is Op.CONST and exponent.attr in (1, 2, 3, 4):
            return base if exponent.attr == 1 else base ** (exponent.attr - 1) * base
        return make_node(Op.POW, base, exponent)

    def __rpow__(self, other: Operand) -> Node:
        return as_float(other) ** self

    def __matmul__(self, other: Node) -> Node:
        return make_matrix_node(Op.MATMUL, self, other)

    def __neg__(self) -> Node:
        return make_node(Op.NEG, as_float(self))

    def __pos__(self) -> Node:
        return as_float(self)

    def __abs__(self) -> Node:
        return make_node(Op.ABS, as_float(self))

    def __invert__(self) -> Node:
        return self ^ True

    def __bool__(self) -> bool:
        # An optional hyperparameter is an input when it is switched on, and ZERO when it is off.
        if self.op is Op.INPUT and self.attr.is_optional:
            return True
        if self is ZERO:
            return False
        raise RuleError(
            "a traced number has no value yet, so `if`, `and`, `or`, `min` and `max` cannot test it; "
            "write where(condition, a, b), minimum or maximum from talweg.ops, or branch on a bool keyword"
        )

    def __float__(self) -> NoReturn:
        raise RuleError(f"a traced number cannot be passed to `math` or `float`; {OPS_HINT}")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuleError(f"a traced value cannot be converted to a NumPy array; {OPS_HINT}")

    def __array_function__(self, function: Callable[..., Any], *args: Any) -> NoReturn:
        raise RuleError(f"a traced value cannot be passed to numpy.{function.__name__}; {OPS_HINT}")

    def __repr__(self) -> str:
        return f"<traced {self.op}>"


_interned_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_intern_lock = threading.RLock()


def _intern_node(op: Op, args: tuple[Node, ...], attr: Any, dtype: ScalarType, shape: Shape) -> Node:
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, dtype, shape, repr(attr) if op is Op.CONST else attr, *map(id, args))
    with _intern_lock:
        return _interned_nodes.setdefault(key, Node(op, args, attr, dtype, shape))


def make_leaf(op: Op, attr: Any = None, dtype: ScalarType = "float", shape: Shape = SCALAR) -> Node:
    return _intern_node(op, (), attr, dtype, shape)


def make_node(op: Op, *args: Node, attr: Any = None) -> Node:
    shape = infer_shape(op, [arg.symbolic_shape for arg in args], attr)
    return _intern_node(op, args, attr, infer_dtype(op, args[-1].dtype), shape)


def make_matrix_node(op: Op, *operands: Operand, attr: Any = None) -> Node:
    """Build a library op. The parameter must have at least two dimensions."""
    get_context().read_ndim(minimum=2)
    return make_node(op, *map(as_float, operands), attr=attr)


def make_sum(op: Op, value: Node, attr: Any = None) -> Node:
    """Build a reduction. A product is left to the reduction, so that float32 squares cannot overflow."""
    return make_node(op, *(value.args if value.op is Op.MUL else (value,)), attr=attr)


def make_size(axis: int | None) -> Node:
    return make_leaf(Op.LOAD, SizeRef(axis))


def get_dim_size(dim: Dim) -> Node:
    return as_float(1) if dim is Dim.ONE else make_size(-2 if dim is Dim.ROWS else -1)


def as_float(value: Operand) -> Node:
    """Convert `value` to a float node. A condition becomes 1 or 0."""
    if isinstance(value, Node):
        return where(value, 1, 0) if value.dtype == "bool" else value
    if not isinstance(value, numbers.Real):
        raise RuleError(f"a rule computes with traced values and numbers, got {type(value).__name__}")
    return make_leaf(Op.CONST, float(value))


def as_int(value: Operand, dtype: ScalarType = "int32") -> Node:
    """Convert a number to an int constant, wrapping it to the range of `dtype`."""
    if isinstance(value, Node):
        return value
    half_range = 2 ** (INT_BIT_COUNTS[dtype] - 1)
    return make_leaf(Op.CONST, (int(value) + half_range) % (2 * half_range) - half_range, dtype)


def as_bool(value: Operand) -> Node:
    if isinstance(value, bool):
        return make_leaf(Op.CONST, value, "bool")
    if isinstance(value, Node) and value.dtype == "bool":
        return value
    raise RuleError("a condition must be a comparison, such as `g != 0`; bracket each side of `&` and `|`")


def promote_operands(left: Operand, right: Operand) -> tuple[Node, Node]:
    """Convert both operands to ints if either is an int node, and otherwise to floats."""
    for operand in (left, right):
        if isinstance(operand, Node) and operand.dtype in INT_BIT_COUNTS:
            return as_int(left, operand.dtype), as_int(right, operand.dtype)
    return as_float(left), as_float(right)


def where(condition: Node | bool, a: Operand, b: Operand) -> Node:
    """Return `a` where `condition` holds, and `b` elsewhere.

    Both are computed, with one exception. If `condition` is one value per tensor, such as `t % 10 == 0`,
    the matrix operations that only one branch needs run only on the steps that select it.

    Args:
        condition: A comparison, several joined by `&`, `|` and `~`, or a bool.
        a: The value where `condition` is true.
        b: The value where it is false.

    Returns:
        The selected values.

    Raises:
        RuleError: If `condition` is a number, or the shapes do not broadcast.
    """
    if isinstance(condition, bool):
        return as_float(a if condition else b)
    return make_node(Op.WHERE, as_bool(condition), *promote_operands(a, b))


def topological_sort(outputs: Iterable[Node], stop_at: Container[Op] = ()) -> list[Node]:
    """Return every node that `outputs` need, each after its arguments.

    A node whose op is in `stop_at` is listed, but its arguments are not visited.
    """
    visited: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        node = stack[-1]
        pending = () if node.op in stop_at else [arg for arg in node.args if arg not in visited]
        if pending:
            stack += reversed(pending)
        else:
            visited[stack.pop()] = None
    return list(visited)


def rewrite_graph(outputs: Iterable[Node], visit: Callable[[Node], Node]) -> dict[Node, Node]:
    """Apply `visit` from the leaves up, and return the replacement of each node."""
    replacements: dict[Node, Node] = {}
    for node in topological_sort(outputs):
        replacements[node] = visit(replace_args(node, [replacements[arg] for arg in node.args]))
    return replacements


def replace_args(node: Node, args: list[Node]) -> Node:
    if all(new is old for new, old in zip(args, node.args)):
        return node
    return make_node(node.op, *args, attr=node.attr)


ZERO = as_float(0)
EPSILON = make_leaf(Op.EPSILON)
ELEMENT_INDEX = make_leaf(Op.ELEMENT_INDEX, dtype="int32", shape=ELEMENT)
PARAMETER_INDEX = make_leaf(Op.PARAMETER_INDEX, dtype="int32")
