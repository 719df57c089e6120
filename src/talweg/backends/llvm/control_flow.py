"""Loops and variables for an `llvmlite.ir.IRBuilder`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from talweg.backends.llvm.ops import I64, IRValue


@contextmanager
def emit_while_loop(builder: Any) -> Iterator[Callable[[IRValue], None]]:
    """Emit an endless loop. Yield a function that emits a break unless its condition holds."""
    body = builder.append_basic_block()
    exit_block = builder.append_basic_block()

    def break_unless(condition: IRValue) -> None:
        continuation = builder.append_basic_block()
        builder.cbranch(condition, continuation, exit_block)
        builder.position_at_end(continuation)

    builder.branch(body)
    builder.position_at_end(body)
    yield break_unless
    builder.branch(body)
    builder.position_at_end(exit_block)


@contextmanager
def emit_range_loop(builder: Any, start: IRValue, stop: IRValue, step: int = 1) -> Iterator[IRValue]:
    """Emit a loop over `range(start, stop, step)`, and yield its index."""
    preheader = builder.block
    with emit_while_loop(builder) as break_unless:
        index = builder.phi(I64)
        index.add_incoming(start, preheader)
        break_unless(builder.icmp_signed("<", index, stop))
        yield index
        index.add_incoming(builder.add(index, I64(step)), builder.block)


def emit_variable(builder: Any, initial_value: IRValue) -> IRValue:
    """Allocate a stack slot in the entry block, assign `initial_value` here, and return its address."""
    with builder.goto_entry_block():
        address = builder.alloca(initial_value.type)
    builder.store(initial_value, address)
    return address
