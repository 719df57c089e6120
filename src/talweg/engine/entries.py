"""Analyzing single parameters: which compiled rule, backend and layouts each one needs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from talweg.backends.interface import Array
from talweg.compiler.buffer import escape_state_name
from talweg.compiler.compile import compile_rule
from talweg.compiler.lowering import CompileKey
from talweg.compiler.sharding import ShardingError
from talweg.engine.array_adapter import ArrayAdapter, Interception
from talweg.engine.dispatch import (
    Dispatch,
    get_working_layout,
    needs_gradient_copy,
    select_dispatch,
    specialize_small_matrices,
    validate_layouts,
)
from talweg.engine.geometry import Geometry, assign_roles, get_mesh_dims
from talweg.engine.layout import InvalidParameterError, Layout, to_dense_layout
from talweg.engine.param_groups import ParamGroupCache, RuleBinding
from talweg.graph.errors import AxisError
from talweg.graph.rule import DEFAULT_NDIM, StaticOptions
from talweg.graph.shape import Dim

_FLOAT_DTYPES = ("float64", "float32", "bfloat16", "float16")


class ParameterSpec(NamedTuple):
    """What follows from a parameter's options and layouts. Many parameters share one.

    Attributes:
        working_layout: The layout in which the weight is updated. If it is not `layout`, a copy is updated.
        copies_gradient: Whether the gradient is first copied into the working layout.
    """

    dispatch: Dispatch
    layout: Layout
    gradient_layout: Layout
    working_layout: Layout
    copies_gradient: bool
    geometry: Geometry


class ParameterEntry(NamedTuple):
    """One parameter of the optimizer."""

    weight: Array
    state_key: Hashable
    parameter_index: int
    group_index: int
    spec: ParameterSpec


class ParameterAnalyzer:
    """Builds the entry of each parameter. It is valid while the weights and static options stay the same."""

    def __init__(
        self,
        binding: RuleBinding,
        adapter: ArrayAdapter,
        groups: ParamGroupCache,
        names: Sequence[str],
        interception: Interception,
    ) -> None:
        self.weights = groups.weights
        self.names = names
        self.state_keys = [
            adapter.get_state_key(weight, index) for index, weight in enumerate(groups.weights)
        ]
        self._binding = binding
        self._rule = binding.rule
        self._adapter = adapter
        self._interception = interception
        self._static_options = list(groups.static_options)
        self._group_indices = [index for index, size in enumerate(groups.group_sizes) for _ in range(size)]
        self._compressible_keys = {
            options: self._find_compressible_keys(options) for options in set(groups.static_options)
        }
        self._specs: dict[Hashable, ParameterSpec] = {}
        self._previous_specs: dict[int, ParameterSpec] = {}  # by parameter index, from its last gradient

    def _find_compressible_keys(self, options: StaticOptions) -> set[str]:
        """Return the state keys that `state_dtype` applies to. Two states of a rule may share a key."""
        states = self._rule.states
        keys = {name: self._binding.state_keys.get(name, escape_state_name(name)) for name in states}
        updated_states = self._rule.get_variant(options, DEFAULT_NDIM).updated_states
        excluded = {keys[name] for name in updated_states if not states[name].is_compressible}
        return {keys[name] for name, kind in states.items() if kind.is_compressible} - excluded

    def add_parameter_name(self, index: int, error: InvalidParameterError) -> InvalidParameterError:
        return InvalidParameterError(f"{self.names[index]} {error}")

    def analyze_parameter(
        self, index: int, gradient: Array | None, state: Mapping[str, Any]
    ) -> ParameterEntry:
        """Return the entry of a parameter. Without `gradient`, assume one like its last, or like itself."""
        weight, group_index = self.weights[index], self._group_indices[index]
        layout = self._adapter.get_layout(weight)
        previous = self._previous_specs.get(index)
        if gradient is not None:
            gradient_layout = self._adapter.get_layout(gradient)
        elif previous and previous.layout == layout:
            gradient_layout = previous.gradient_layout
        else:
            gradient_layout = to_dense_layout(layout, layout.dtype)

        options = self._static_options[group_index]
        has_wide_state = layout.dtype == "bfloat16" and any(
            getattr(state.get(key), "itemsize", 0) > 2 for key in self._compressible_keys[options]
        )
        key = (options, layout, gradient_layout, weight.shape, has_wide_state)
        spec = self._specs.get(key)
        if spec is None:
            spec = self._specs[key] = self._build_spec(*key)
        if gradient is not None:
            self._previous_specs[index] = spec
        return ParameterEntry(weight, self.state_keys[index], index, group_index, spec)

    def _build_spec(
        self,
        options: StaticOptions,
        layout: Layout,
        gradient: Layout,
        shape: tuple[int, ...],
        has_wide_state: bool,
    ) -> ParameterSpec:
        values = dict(zip(self._rule.all_options, options))
        state_dtype = _select_state_dtype(values, layout.dtype, has_wide_state)
        validate_layouts(layout, gradient)
        key = CompileKey(
            self._rule, options, layout.dtype, gradient.dtype, state_dtype, self._binding.stores_step_count
        )
        is_complex = len(layout.shape) > len(shape)
        roles: tuple[Dim, ...] = (Dim.COLUMNS,) * len(layout.shape)
        if self._rule.get_variant(options, DEFAULT_NDIM).uses_ndim:
            if is_complex:
                raise InvalidParameterError(
                    f"is complex, but {self._rule.name} needs the rows and columns of real numbers"
                )
            flatten = self._rule.flatten and not values["stacked"]
            roles = assign_roles(len(shape), flatten)
            key = key._replace(ndim=min(len(shape), 2) if flatten else len(shape))

        try:
            compiled_rule = compile_rule(key)
            if compiled_rule.schedule.temporaries and layout.sharding:
                if layout.sharding.is_partial:
                    raise ShardingError(
                        f"its placements {layout.sharding.placements} must be Shard or Replicate"
                    )
                sharded_dims = frozenset(get_mesh_dims(layout.sharding, roles).values())
                compiled_rule = compile_rule(key._replace(sharded_dims=sharded_dims))
        except (AxisError, ShardingError) as error:
            raise InvalidParameterError(f"of shape {tuple(shape)} cannot be updated: {error}") from None
        schedule = compiled_rule.schedule
        if values["differentiable"] and (schedule.temporaries or schedule.global_kernel):
            raise InvalidParameterError(
                "cannot have differentiable=True with track_norms, or with a rule that has reductions, "
                "matrix operations or Global state"
            )

        dispatch = select_dispatch(compiled_rule, layout, gradient, self._interception)
        working_layout = get_working_layout(compiled_rule, layout)
        geometry = Geometry((*shape, 2) if is_complex else tuple(shape), layout.shape, roles)
        dispatch = specialize_small_matrices(dispatch, geometry)
        copies_gradient = needs_gradient_copy(dispatch, working_layout, gradient)
        return ParameterSpec(dispatch, layout, gradient, working_layout, copies_gradient, geometry)


def _select_state_dtype(options: Mapping[str, Any], weight_dtype: str, has_wide_state: bool) -> str:
    """Return the dtype of `Moment` and `Square` state, or "8bit"."""
    if weight_dtype not in _FLOAT_DTYPES:
        raise InvalidParameterError(
            f"has dtype {weight_dtype}, but only floats of 16, 32 or 64 bits can be optimized"
        )
    if options["master_weights"] and weight_dtype == "float16":
        raise InvalidParameterError(
            "is float16, but master_weights needs bfloat16, which is the top half of a float32"
        )
    for name in ("state_dtype", "master_weights"):
        if options[name] and options["differentiable"]:
            raise InvalidParameterError(
                f"cannot have both {name} and differentiable=True: rounding has no derivative"
            )
    if options["state_dtype"]:
        return str(options["state_dtype"])
    # float16 lacks the range for moments, and float32 state that already exists is not narrowed.
    has_master_weights = options["master_weights"] and weight_dtype == "bfloat16"
    needs_float32 = weight_dtype == "float16" or has_wide_state or has_master_weights
    return "float32" if needs_float32 else weight_dtype
