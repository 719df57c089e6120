"""Running the element part of a kernel on lists of tensors, with torch's `foreach` operations.

Unlike a concatenation, this copies nothing. It supports only arithmetic on buffers of the working precision.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from talweg.backends.eager.ops import Function
from talweg.backends.eager.program import Instruction, Program
from talweg.backends.eager.scalars import ScalarOperands
from talweg.backends.interface import Array
from talweg.compiler.buffer import GRADIENT
from talweg.graph.node import Node
from talweg.graph.op import Op

_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW, Op.NEG, Op.ABS, Op.FLOOR, Op.SQRT, Op.EXP, Op.LOG)
_FUNCTION_NAMES = {op: str(op) for op in _OPS} | {Op.MIN: "minimum", Op.MAX: "maximum"}


class ForeachCall(NamedTuple):
    """An instruction as a `foreach` function. Its first argument is a list, and may receive the result."""

    instruction: Instruction
    function: Function
    args: tuple[Node, ...]
    is_in_place: bool


@functools.lru_cache(maxsize=4096)
def translate_program(program: Program, get_foreach_function: Function) -> list[ForeachCall] | None:
    """Return the calls that compute the nodes of `program`, or None if `foreach` operations cannot."""
    kernel = program.kernel
    if not kernel.stores or get_foreach_function("copy_") is None:
        return None
    if kernel.reductions or any(buffer.dtype != kernel.precision for buffer in kernel.element_buffers):
        return None
    for node in kernel.stores.values():
        if not node.symbolic_shape or (node.op is Op.LOAD and node.attr.name != GRADIENT):
            return None
    calls = []
    for instruction in program.instructions:
        node, args, reused_arg = instruction.node, instruction.args, instruction.reused_arg
        if node.op is Op.LOAD:
            continue
        is_commutative = node.op in (Op.ADD, Op.MUL, Op.MIN, Op.MAX) and not instruction.fused_name
        if is_commutative and (args[1] is reused_arg or not args[0].symbolic_shape):
            args = args[::-1]
        if node.op not in _FUNCTION_NAMES or not args[0].symbolic_shape:
            return None
        name = instruction.fused_name or _FUNCTION_NAMES[node.op]
        function = get_foreach_function(name + "_" if args[0] is reused_arg else name)
        calls.append(ForeachCall(instruction, function, args, args[0] is reused_arg))
    return calls


def run_calls(
    program: Program,
    calls: list[ForeachCall],
    operands: ScalarOperands,
    arrays: Mapping[str, list[Array]],
    get_foreach_function: Function,
) -> None:
    """Run `calls` on the tensors of each buffer in `arrays`."""
    count = len(arrays[next(iter(program.stores)).name])
    values = {
        node: value if isinstance(value, float) else [value] * count
        for node, value in operands.uniforms.items()
    }
    for node in program.buffer_views:
        values[node] = arrays[node.attr.name]
    for instruction, function, args, is_in_place in calls:
        result = function(*map(values.__getitem__, args), **operands.coefficients.get(instruction.node, {}))
        values[instruction.node] = values[args[0]] if is_in_place else result
        for arg in instruction.dead_args:
            del values[arg]
    for buffer, node in program.stores.items():
        if values[node] is not arrays[buffer.name]:
            get_foreach_function("copy_")(arrays[buffer.name], values[node])
