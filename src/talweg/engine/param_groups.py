"""Reading parameter groups, which any code may rewrite between two steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, count
from operator import is_, is_not, itemgetter
from typing import Any

from talweg.backends.interface import Array, RuntimeInputs
from talweg.engine.array_adapter import ArrayAdapter
from talweg.graph.hyperparameters import FINITE, Hyperparameter
from talweg.graph.rule import Rule, StaticOptions

type Group = dict[str, Any]

_IMMUTABLE_TYPES = {float, int, bool, str, type(None)}
_STALE = object()
_get_params = itemgetter("params")


@dataclass(frozen=True)
class RuleBinding:
    """How a front end names a rule's options and state.

    Attributes:
        tuple_options: The group keys that hold several hyperparameters, such as "betas".
        state_keys: The key of each state that is not stored under its own name.
        ignored_options: The options that keep their defaults whatever a group holds.
        stores_step_count: Whether the state has a step count even if nothing needs one.
        allow_negative_lr: Whether lr may leave its range between steps, as it does by a rounding error
            under some of torch's schedulers.
    """

    rule: Rule
    tuple_options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    state_keys: Mapping[str, str] = field(default_factory=dict)
    ignored_options: tuple[str, ...] = ()
    stores_step_count: bool = True
    allow_negative_lr: bool = False

    def unpack_group(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options in `group`, under the rule's names."""
        excluded = {*chain.from_iterable(self.tuple_options.values()), *self.ignored_options}
        values = {
            key: value for key, value in group.items() if key in self.rule.all_options and key not in excluded
        }
        for key, names in self.tuple_options.items():
            if key in group:
                values.update(zip(names, validate_tuple(key, group[key], len(names))))
        return values


def validate_tuple(key: str, value: Any, length: int = 2) -> Any:
    """Return `value`, or raise ValueError if it does not have `length` elements."""
    if not hasattr(value, "__len__") or len(value) != length:
        expected = "a pair of" if length == 2 else length
        raise ValueError(f"{key} must be {expected} numbers, got {value!r}")
    return value


def validate_one_element(name: str, array: Array) -> Array:
    if any(size != 1 for size in array.shape):
        raise ValueError(f"Tensor {name} must be 1-element, but its shape is {tuple(array.shape)}")
    return array


class ParamGroupCache:
    """The weights, static options and run-time inputs that the groups held when they were last read.

    Attributes:
        version: Increases when the weights or the static options change.
    """

    def __init__(self, binding: RuleBinding, adapter: ArrayAdapter, defaults: Mapping[str, Any]) -> None:
        self._binding = binding
        self._adapter = adapter
        self._defaults = defaults
        self._options = dict(binding.rule.all_options)
        self._option_indices = binding.rule.option_indices
        lr = self._options.get("lr")
        if binding.allow_negative_lr and lr and not lr.is_optional:
            self._options["lr"] = Hyperparameter("lr", lr.default, FINITE)
        self._option_names = {name: (name,) for name in binding.unpack_group(self._options)}  # by group key
        self._option_names |= binding.tuple_options  # type: ignore[arg-type]

        self.weights: list[Array] = []
        self.group_sizes: list[int] = []
        self.static_options: list[StaticOptions] = []
        self.inputs = RuntimeInputs()
        self.version = 0
        # Every entry of every group, in one flat order:
        self._entries: list[tuple[int, str]] = []  # (group index, key)
        self._entry_indices: dict[tuple[int, str], int] = {}
        self._keys: list[str] = []
        self._values: list[Any] = []  # as last read, or _STALE if it must be read again

    def sync_groups(self, groups: Sequence[Group]) -> None:
        """Read what has changed. Values are compared by identity, because equal tensors may diverge."""
        weight_lists = list(map(_get_params, groups))
        has_same_sizes = list(map(len, weight_lists)) == self.group_sizes
        if not has_same_sizes or not all(map(is_, chain.from_iterable(weight_lists), self.weights)):
            self._reset_groups(weight_lists)
        values = list(chain.from_iterable(map(dict.values, groups)))
        if len(values) == len(self._values) and all(map(is_, values, self._values)):
            return
        if list(chain.from_iterable(groups)) != self._keys:
            self._index_entries(groups)
        for index in list(compress(count(), map(is_not, values, self._values))):
            self._values[index] = _STALE  # so that an invalid value raises again on the next step
            if self._read_entry(*self._entries[index], values[index]):
                self._values[index] = values[index]

    def replace_float(self, group_index: int, key: str, value: Any) -> bool:
        """Replace one float by another, and return True, unless the change needs `sync_groups`."""
        index = self._entry_indices.get((group_index, key))
        if index is None or type(value) is not float or type(self._values[index]) is not float:
            return False
        valid = self._options[key].range
        if not (value and self._values[index] and valid and valid.low < value < valid.high):
            return False
        self._values[index] = value
        self.inputs.values[self.inputs.get_group_offset(group_index) + self._option_indices[key]] = value
        return True

    def _reset_groups(self, weight_lists: list[list[Array]]) -> None:
        self.weights = list(chain.from_iterable(weight_lists))
        self.group_sizes = list(map(len, weight_lists))
        self.static_options = [self._binding.rule.get_static_options({})] * len(weight_lists)
        self.inputs = RuntimeInputs(len(weight_lists), len(self._options))
        defaults = [option.default for option in self._options.values()]
        numbers = [default if isinstance(default, int | float) else 0 for default in defaults]
        self.inputs.values[self.inputs.get_group_offset(0) :] = numbers * len(weight_lists)
        self._entry_indices, self._keys, self._values = {}, [], []
        self.version += 1

    def _index_entries(self, groups: Sequence[Group]) -> None:
        entries = [(group_index, key) for group_index, group in enumerate(groups) for key in group]
        for group_index, key in self._entry_indices.keys() - entries:  # the keys that were deleted
            for name in self._option_names.get(key, ()):
                self._set_option(group_index, self._options[name], self._options[name].default)
        for group_index, group in enumerate(groups):
            for key in self._defaults.keys() - group.keys():
                self._read_entry(group_index, key, self._defaults[key])
        self._entries = entries
        self._entry_indices = dict(zip(entries, count()))
        self._keys = [key for _, key in entries]
        self._values = [_STALE] * len(entries)

    def _read_entry(self, group_index: int, key: str, value: Any) -> bool:
        """Read one entry of a group, and return whether the same object will always have the same value."""
        names = self._option_names.get(key, ())
        items = validate_tuple(key, value, len(names)) if len(names) > 1 else (value,)
        is_immutable = True
        for name, item in zip(names, items):
            option = self._options[name]
            self._set_option(group_index, option, item)
            is_item_immutable = option.range is None or type(item) in _IMMUTABLE_TYPES
            is_immutable &= is_item_immutable and type(value) is not list
        return is_immutable

    def _set_option(self, group_index: int, option: Hyperparameter, value: Any) -> None:
        option_index = self._option_indices[option.name]
        input_index = self.inputs.get_group_offset(group_index) + option_index
        if type(value) is not float and option.range is not None and self._adapter.is_array(value):
            if self._adapter.must_stay_tensor(validate_one_element(option.name, value)):
                self.inputs.set_value(input_index, value)
                self._set_static_option(group_index, option_index, True)
                return
            value = value.item()
        value = option.validate(value)
        self.inputs.set_value(input_index, value if type(value) is float else 0.0)
        self._set_static_option(group_index, option_index, option.get_static_value(value))

    def _set_static_option(self, group_index: int, option_index: int, value: Any) -> None:
        options = self.static_options[group_index]
        if options[option_index] != value:
            self.static_options[group_index] = (*options[:option_index], value, *options[option_index + 1 :])
            self.version += 1
