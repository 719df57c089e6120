"""Creating, validating and converting a parameter's state."""

import math
from collections.abc import Collection, Hashable, Mapping, MutableMapping
from enum import Enum, auto
from typing import Any

from talweg.backends.interface import Array, RuntimeInputs
from talweg.compiler.buffer import (
    EMA,
    EMA_STEP,
    QUANTIZATION_BLOCK_SIZE,
    REMAINDER,
    RESULT,
    STEP,
    BufferSpec,
    escape_state_name,
)
from talweg.compiler.compile import CompiledRule, compile_conversion
from talweg.compiler.storage import CODES, SCALES, BlockFloat8Format, FloatFormat, StorageFormat
from talweg.engine.array_adapter import ArrayAdapter
from talweg.engine.block_scales import BlockScalesValidator
from talweg.engine.entries import ParameterEntry
from talweg.engine.layout import InvalidParameterError, Layout, MemoryKind, to_dense_layout
from talweg.engine.param_groups import RuleBinding
from talweg.engine.single_tensor import bind_single_tensor, select_backend
from talweg.graph.shape import ELEMENT, Shape
from talweg.graph.state_kinds import StateKind

type State = dict[str, Any]
type States = MutableMapping[Any, State]

_FLOAT32_RESULT = FloatFormat(RESULT, "float32")


class Purpose(Enum):
    """Why a state is converted."""

    STEP = auto()  # create what is missing, and drop what this step would leave stale
    READ = auto()  # keep an EMA even if `ema_decay` is off, and create none
    LOAD = auto()  # as READ, and share no array with the source


class StateManager:
    """Converts the states of one rule. It never changes a state that it is given."""

    def __init__(self, binding: RuleBinding, adapter: ArrayAdapter) -> None:
        self._binding = binding
        self._adapter = adapter
        kinds = {escape_state_name(name): kind for name, kind in binding.rule.states.items()}
        self.rule_keys = {
            escape_state_name(name): binding.state_keys.get(name, escape_state_name(name))
            for name in binding.rule.states
        }
        # 8-bit codes take the state's own key: distributed checkpoints match saved keys with live ones.
        self._keys = dict(self.rule_keys)
        for name, key in self.rule_keys.items():
            self._keys |= {name + CODES: key, name + SCALES: key + SCALES}
        self._8bit_formats = {
            self.rule_keys[name]: BlockFloat8Format(name, is_signed=kind is StateKind.MOMENT)
            for name, kind in kinds.items()
            if kind.is_compressible
        }
        self._scales_validator = BlockScalesValidator(adapter)
        self._required_keys: dict[CompiledRule, list[str]] = {}
        self._local_step_counts: dict[Hashable, Array] = {}

    def get_key(self, buffer_name: str) -> str:
        """Return the key under which a state holds the buffer `buffer_name`."""
        return self._keys.get(buffer_name, buffer_name)

    def convert_state(self, old_state: Mapping[str, Any], entry: ParameterEntry, purpose: Purpose) -> State:
        """Return the state that `entry` needs, reusing each array of `old_state` that already fits."""
        compiled_rule = entry.spec.dispatch.compiled_rule
        state = {key: value for key, value in old_state.items() if value is not None}
        for key in self._8bit_formats:
            if key + CODES in state:  # a state dict's entries were installed without `load_states`
                state[key] = state.pop(key + CODES)
        self._check_required_keys(state, compiled_rule)
        formats = compiled_rule.state_formats
        names = {state_format.name for state_format in formats}
        stale_keys = [REMAINDER, EMA, EMA_STEP] if purpose is Purpose.STEP else [REMAINDER]
        for key in stale_keys:
            if key not in names:
                state.pop(key, None)
        if purpose is not Purpose.STEP:
            if EMA not in state:
                formats = [
                    state_format for state_format in formats if state_format.name not in (EMA, EMA_STEP)
                ]
            elif EMA not in names:
                formats = [*formats, FloatFormat(EMA, compiled_rule.state_precision)]

        must_copy = purpose is Purpose.LOAD
        for state_format in formats:
            key = self.get_key(state_format.name)
            if state_format.shape:
                self._convert_array(state, state_format, entry, must_copy)
                if key + SCALES in state:
                    location = entry.parameter_index, key
                    self._scales_validator.record_pair(location, state[key], state[key + SCALES])
            else:
                value = state[key] if key in state else self._get_initial_count(key, old_state)
                device = entry.spec.dispatch.get_scalar_device(entry.spec.layout.device)
                state[key] = self.convert_scalar(key, value, device, must_copy)
        return state

    def _get_initial_count(self, key: str, state: Mapping[str, Any]) -> Any:
        if key == STEP and self._has_rule_state(state):  # torch's SGD saves no step count
            return 1
        if key == EMA_STEP and EMA in state:  # a warm-up from 0 would discard the existing average
            return float(state.get(STEP, 1))
        return 0

    def _has_rule_state(self, state: Mapping[str, Any]) -> bool:
        return bool(state) and any(state.get(key) is not None for key in self._keys.values())

    def _check_required_keys(self, state: Mapping[str, Any], compiled_rule: CompiledRule) -> None:
        """Raise if a started state lacks a key, except that of an optional term such as momentum."""
        if STEP not in state and not self._has_rule_state(state):
            return
        if compiled_rule not in self._required_keys:
            self._required_keys[compiled_rule] = self._find_required_keys(compiled_rule)
        for key in self._required_keys[compiled_rule]:
            if key not in state:
                raise InvalidParameterError(
                    f"has state without {key!r}, so that state is from another rule or other options; "
                    f"expected the keys {self._required_keys[compiled_rule]}, got {list(state)}"
                )

    def _find_required_keys(self, compiled_rule: CompiledRule) -> list[str]:
        rule, key = self._binding.rule, compiled_rule.key
        options = zip(rule.all_options.values(), key.options)
        minimal_options = tuple(False if option.is_optional else value for option, value in options)
        names = rule.get_variant(minimal_options, key.ndim).updated_states
        keys = [
            self.rule_keys[escape_state_name(name)] for name in names if name in compiled_rule.rule_formats
        ]
        return [STEP, *keys] if self._binding.stores_step_count else keys

    def convert_scalar(self, key: str, value: Any, device: str, must_copy: bool) -> Array:
        """Return `value` as a float64 scalar on `device` that kernels can update."""
        if self._adapter.is_array(value):
            layout = self._adapter.get_layout(value)
            if not must_copy and layout == Layout((), (), "float64", device):
                return value
            if layout.size != 1 or layout.memory_kind is MemoryKind.FREED:
                raise InvalidParameterError(f"has state {key!r} that is not one number")
        return self._adapter.create_scalar(float(value), device)

    def get_step_counter(self, key: Hashable, existing_state: Mapping[str, Any], device: str) -> Array:
        """Return the `LOCAL_STEP` buffer of parameter `key`. It is 0 if `existing_state` is not started.

        State can exist while the counter is 0, as after a skipped step. All of a parameter's plans share it.
        """
        counter = self._local_step_counts.get(key)
        initial_count = float(existing_state.get(STEP, 1)) if counter is None else counter
        counter = self.convert_scalar(STEP, initial_count, device, must_copy=False)
        self._local_step_counts[key] = counter
        if not self._has_rule_state(existing_state):
            counter *= 0
        return counter

    def release_step_counters(self, kept_keys: Collection[Hashable]) -> None:
        """Drop the counters of all other parameters, so that removed parameters can be freed."""
        counters = self._local_step_counts
        if counters:
            self._local_step_counts = {key: counters[key] for key in kept_keys if key in counters}

    def create_template(self, entry: ParameterEntry, shape: Shape = ELEMENT) -> Array:
        """Return an array whose shape, dimension order and sharding a buffer of `shape` must have."""
        spec = entry.spec
        is_copied = spec.working_layout is not spec.layout
        is_reordered = is_copied and spec.working_layout != to_dense_layout(spec.layout, spec.layout.dtype)
        if shape == ELEMENT and not is_reordered:
            return entry.weight
        return self._adapter.create_template(entry.weight, spec.geometry, shape)

    def _convert_array(
        self, state: State, state_format: StorageFormat, entry: ParameterEntry, must_copy: bool
    ) -> None:
        adapter, key = self._adapter, self.get_key(state_format.name)
        template = self.create_template(entry, state_format.shape)
        layout = entry.spec.working_layout if template is entry.weight else adapter.get_layout(template)
        if key not in state:
            state.update(self._create_buffers(state_format, template, layout))
            if key == EMA:  # the first step starts it from the weights of that moment
                adapter.get_local_view(state[key])[...] = math.nan
            return

        actual = {key: self._validate_array(key, state[key], entry.weight, template, layout)}
        is_8bit = actual[key].dtype == "uint8"
        if is_8bit:
            actual[key + SCALES] = self._validate_scales(state, key, layout, entry.parameter_index)
        expected = {
            self.get_key(buffer.name): _get_buffer_layout(buffer, layout) for buffer in state_format.buffers
        }
        if actual == expected and (is_8bit or not must_copy or state[key].shape == template.shape):
            if must_copy:
                for name in actual:
                    state[name] = adapter.clone(state[name])
            return

        values = self._decode_8bit_array(state, key, "float32") if is_8bit else state[key]
        state.pop(key + SCALES, None)
        if isinstance(state_format, FloatFormat):
            state[key] = adapter.copy_like(template, values, state_format.dtype)
        else:
            state.update(self._create_buffers(state_format, template, layout))
            float32_copy = adapter.copy_like(template, values, "float32")
            self._run_conversion(_FLOAT32_RESULT, state_format, float32_copy, state)

    def _validate_array(self, key: str, value: Any, weight: Array, template: Array, layout: Layout) -> Layout:
        if not self._adapter.is_array(value):
            raise InvalidParameterError(
                f"has state {key!r} of type {type(value).__name__}; it must be an array"
            )
        actual = self._adapter.get_layout(value)
        if actual.memory_kind is MemoryKind.FREED:
            raise InvalidParameterError(f"has state {key!r} whose memory was freed")
        # Equally sharded arrays are compared by their local shapes, and others by their global shapes.
        is_equally_sharded = actual.sharding == layout.sharding
        if (actual.shape != layout.shape) if is_equally_sharded else (value.shape != template.shape):
            raise InvalidParameterError(
                f"has shape {tuple(weight.shape)}, but its state {key!r} has shape {tuple(value.shape)}; "
                f"expected {tuple(template.shape)}"
            )
        return actual

    def _validate_scales(self, state: State, key: str, layout: Layout, parameter_index: int) -> Layout:
        scales = state.get(key + SCALES)
        actual = self._adapter.get_layout(scales) if self._adapter.is_array(scales) else None
        if (
            actual is None
            or actual.shape != (_count_blocks(layout),)
            or not self._scales_validator.is_valid_pair((parameter_index, key), state[key], scales)
        ):
            raise InvalidParameterError(
                f"has 8-bit state {key!r} without the {key + SCALES!r} that belong to it; call the "
                "optimizer's decode_state() before slicing, reordering or editing its state"
            )
        return actual

    def _create_buffers(self, state_format: StorageFormat, template: Array, layout: Layout) -> State:
        buffers = {}
        for buffer in state_format.buffers:
            if buffer.is_per_block:
                array = self._adapter.create_zeros((_count_blocks(layout),), buffer.dtype, layout.device)
            else:
                array = self._adapter.create_zeros_like(template, buffer.dtype)
            buffers[self.get_key(buffer.name)] = array
        return buffers

    def get_8bit_keys(self, state: Mapping[str, Any]) -> list[str]:
        return [key for key in self._8bit_formats if key + SCALES in state]

    def decode_8bit_state(self, state: Mapping[str, Any], key: str, dtype: str) -> State:
        """Return `state` with its 8-bit entry `key` converted to floats of `dtype`."""
        others = {name: value for name, value in state.items() if name != key + SCALES}
        return others | {key: self._decode_8bit_array(state, key, dtype)}

    def _decode_8bit_array(self, state: Mapping[str, Any], key: str, dtype: str) -> Array:
        result = self._adapter.create_zeros_like(state[key], dtype)
        self._run_conversion(self._8bit_formats[key], _FLOAT32_RESULT, result, state)
        return result

    def _run_conversion(
        self, source: StorageFormat, target: StorageFormat, result: Array, state: Mapping[str, Any]
    ) -> None:
        kernel = compile_conversion(source, target)
        arrays = {buffer.name: state.get(self.get_key(buffer.name)) for buffer in kernel.buffers}
        arrays[RESULT] = result
        layout = self._adapter.get_layout(result)
        backend = select_backend(kernel, arrays, layout, self._adapter, is_reused=False)
        bind_single_tensor(kernel, arrays, layout, self._adapter, backend)(RuntimeInputs())


def _count_blocks(layout: Layout) -> int:
    return math.ceil(layout.size / QUANTIZATION_BLOCK_SIZE)


def _get_buffer_layout(buffer: BufferSpec, template: Layout) -> Layout:
    if buffer.is_per_block:
        template = Layout((_count_blocks(template),), (1,), buffer.dtype, template.device)
    return to_dense_layout(template, buffer.dtype)
