"""Checking the layouts of arrays and reading their addresses, in one compiled call for a whole list.

Through Python's attributes, that takes longer than a small model's update. The fields that are read here
belong to NumPy's ABI: every compiled extension has their offsets built in.
"""

import ctypes
import functools
from array import array as typed_array
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from talweg.backends.interface import Array
from talweg.backends.llvm import jit
from talweg.backends.llvm.control_flow import emit_range_loop, emit_variable
from talweg.backends.llvm.ops import I8, I32, I64, POINTER, IRType, IRValue
from talweg.engine.array_adapter import LayoutGuard

# Byte offsets from the end of the object header, in PyArrayObject and in PyArray_Descr.
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _DTYPE, _FLAGS = -8, 0, 8, 16, 24, 40, 48
_DTYPE_WORD = 8  # one word holds a dtype's kind, byte order and type number
_HEADER_SIZE = object.__basicsize__
_WRITEABLE_FLAG = 0x400


def get_addresses(arrays: Sequence[Array]) -> list[int]:
    return [array.ctypes.data for array in arrays]


def create_guard(expected_arrays: Sequence[Array]) -> LayoutGuard:
    """See `talweg.engine.array_adapter.LayoutGuard`."""
    if jit.get_jit_failure():
        expected = _describe_arrays(expected_arrays)
        return lambda arrays: get_addresses(arrays) if _describe_arrays(arrays) == expected else None

    count = len(expected_arrays)
    table = typed_array("q", [count, *[0] * count])  # the count, the addresses, and then the expected words
    for array in expected_arrays:
        dtype_word = ctypes.c_int64.from_address(id(array.dtype) + _HEADER_SIZE + _DTYPE_WORD).value
        table.extend((dtype_word, _WRITEABLE_FLAG * array.flags.writeable, array.ndim))
        table.extend(word for pair in zip(array.shape, array.strides) for word in pair)
    check_arrays = _compile_check()
    table_address = table.buffer_info()[0]
    addresses = memoryview(table)[1 : 1 + count]
    return lambda arrays: (
        addresses.tolist() if len(arrays) == count and check_arrays(arrays, table_address) else None
    )


def _describe_arrays(arrays: Sequence[Array]) -> list[Any]:
    return [
        type(array) is np.ndarray and (array.dtype, array.shape, array.strides, array.flags.writeable)
        for array in arrays
    ]


@functools.cache
def _compile_check() -> Any:
    """Return `check(list_of_arrays, table_address)`. It holds the GIL."""
    target = jit.get_host_target()
    signature = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.py_object, ctypes.c_void_p)
    return jit.load_functions(target.parse_module(_build_module()), target, check=signature)[0]


def _build_module() -> Any:
    module = ir.Module("guard")
    function = ir.Function(module, ir.FunctionType(I32, [POINTER, POINTER]), "check")
    builder = ir.IRBuilder(function.append_basic_block())
    arrays, table = function.args

    def get_word_address(base: IRValue, index: IRValue) -> IRValue:
        return builder.gep(base, [index], source_etype=I64)

    def load_field(instance: IRValue, offset: int, field_type: IRType) -> IRValue:
        return builder.load(
            builder.gep(instance, [I64(_HEADER_SIZE + offset)], source_etype=I8), typ=field_type
        )

    def fail_unless(condition: IRValue) -> None:
        with builder.if_then(builder.not_(condition)):
            builder.ret(I32(0))

    def expect_next_word(value: IRValue) -> None:
        index = builder.load(cursor)
        builder.store(builder.add(index, I64(1)), cursor)
        fail_unless(builder.icmp_signed("==", builder.load(get_word_address(table, index), typ=I64), value))

    count = builder.load(table, typ=I64)
    cursor = emit_variable(builder, builder.add(count, I64(1)))
    get_item_address = I64(ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value)
    get_item = builder.inttoptr(get_item_address, ir.FunctionType(POINTER, [POINTER, I64]).as_pointer())
    with emit_range_loop(builder, I64(0), count) as array_index:
        array = builder.call(get_item, [arrays, array_index])
        fail_unless(builder.icmp_unsigned("!=", array, POINTER(None)))  # ctypes then raises the pending error
        fail_unless(builder.icmp_unsigned("==", load_field(array, _TYPE, I64), I64(id(np.ndarray))))
        expect_next_word(load_field(load_field(array, _DTYPE, POINTER), _DTYPE_WORD, I64))
        expect_next_word(
            builder.zext(builder.and_(load_field(array, _FLAGS, I32), I32(_WRITEABLE_FLAG)), I64)
        )
        ndim = builder.zext(load_field(array, _NDIM, I32), I64)
        expect_next_word(ndim)
        with emit_range_loop(builder, I64(0), ndim) as dim:
            for offset in (_SHAPE, _STRIDES):
                expect_next_word(
                    builder.load(get_word_address(load_field(array, offset, POINTER), dim), typ=I64)
                )
        builder.store(
            load_field(array, _DATA, I64), get_word_address(table, builder.add(array_index, I64(1)))
        )
    builder.ret(I32(1))
    return module
