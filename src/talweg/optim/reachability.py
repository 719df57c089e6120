"""Conservative analysis of which tensors a Python object can read when it is called.

`backward_step` applies it to the Python code that autograd runs: checkpointed segments, custom functions and
hooks. It follows attributes, containers, closures, classes and the globals that functions name.
"""

import dis
import functools
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from talweg.optim import torch_internals

_TRUSTED_PACKAGES = sys.stdlib_module_names | {"numpy", "peft", "timm", "torch", "transformers", "triton"}
"""Packages that are assumed not to keep a model's weights in their global variables or classes."""

_ATOMIC_TYPES = (np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, torch.layout, torch.memory_format)
_SKIPPED_TYPES = frozenset({type(None), bool, int, float, str, bytes, CodeType, torch.Generator, torch.Size})
_CONTAINER_TYPES = frozenset({dict, list, tuple, set})
_HAS_GC_FLAG = 1 << 14  # Py_TPFLAGS_HAVE_GC: `gc.get_referents` sees the instance's references
_MAX_OBJECT_COUNT = 100_000


def find_reachable_tensors(roots: Iterable[Any]) -> list[Tensor] | None:
    """Return the tensors that code can reach from `roots`, or None if the analysis cannot bound them."""
    tensors = []
    visited: dict[int, Any] = {}  # holds the objects, so that their ids are not reused
    stack = list(roots)
    while stack:
        value = stack.pop()
        value_type = type(value)
        if value_type in _SKIPPED_TYPES or id(value) in visited:
            continue
        visited[id(value)] = value
        if value_type in _CONTAINER_TYPES:
            stack += gc.get_referents(value)
            continue
        if issubclass(value_type, Tensor):
            tensors.append(value)
        references = _get_references(value)
        if references is None or len(visited) > _MAX_OBJECT_COUNT:
            return None
        stack += references
    return tensors


def _get_references(value: Any) -> Iterable[Any] | None:
    """Return the objects that `value` gives access to, or None if it may have references that are hidden."""
    value_type = type(value)
    if issubclass(value_type, Tensor):
        return [*vars(value).values(), *torch_internals.get_saved_checkpoint_inputs(value)]
    if issubclass(value_type, type):
        return () if _is_trusted(value.__module__) else [*vars(value).values(), *value.__bases__]
    if issubclass(value_type, ModuleType):
        return () if _is_trusted(value.__name__) else vars(value).values()
    if value_type is FunctionType:
        return _iter_function_references(value)
    if issubclass(value_type, weakref.ref):
        return [value()]
    if value_type in weakref.ProxyTypes:
        return None
    if torch_internals.is_saved_tensor(value):
        return torch_internals.get_saved_tensor_contents(value)
    if value_type is np.ndarray and value.dtype != object:
        return [value.base]
    if torch_internals.is_script_object(value):
        return None
    if value_type.__flags__ & _HAS_GC_FLAG:
        return gc.get_referents(value)
    is_standard_type = value_type.__module__.partition(".")[0] in sys.stdlib_module_names
    return () if is_standard_type or issubclass(value_type, _ATOMIC_TYPES) else None


def _iter_function_references(function: FunctionType) -> Iterator[Any]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
    namespace = function.__globals__
    if not _is_trusted(namespace.get("__name__")):
        global_names, imported_names = _get_referenced_names(function.__code__)
        yield from map(namespace.get, global_names)
        yield from map(sys.modules.get, imported_names)


@functools.lru_cache(maxsize=4096)
def _get_referenced_names(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the global variables that `code` and its nested functions load, and the modules they import."""
    instructions = list(dis.get_instructions(code))
    global_names = {entry.argval for entry in instructions if entry.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imported_names = {entry.argval for entry in instructions if entry.opname == "IMPORT_NAME"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_global_names, nested_imported_names = _get_referenced_names(constant)
            global_names |= nested_global_names
            imported_names |= nested_imported_names
    return global_names, imported_names


def _is_trusted(module_name: Any) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _TRUSTED_PACKAGES
