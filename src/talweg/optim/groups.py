"""Creating and validating an optimizer's parameter groups."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from talweg.engine.engine import ALL_GROUP_OPTIONS
from talweg.engine.param_groups import Group, RuleBinding
from talweg.optim import checkpoints, modules
from talweg.optim.validation import check_group


class ParamGroupsOptimizer(Optimizer):
    """The methods of `RuleOptimizer` that create parameter groups."""

    _binding: ClassVar[RuleBinding]
    _module: nn.Module | None
    _norm_group: Any

    def _create_param_groups(self, module: nn.Module) -> list[Group]:
        """Return the parameter groups for `module`. Override this to give parameters different options.

        `self.defaults` is set when this is called. If the constructor receives both `params` and `module=`,
        each group in `params` is split by these groups, and takes from them the options that it lacks.
        """
        return [{"params": list(module.parameters())}]

    def _resolve_params(self, params: Any) -> Any:
        """Return the parameters or groups for `Optimizer.__init__`."""
        if isinstance(params, Tensor | set):  # torch reports both
            return params
        if self._module is not None:
            module_groups = self._create_param_groups(self._module)
            if params is self._module:
                return module_groups if any(group["params"] for group in module_groups) else []
            if any(group.keys() != {"params"} for group in module_groups):
                params = modules.split_groups(params, module_groups)
        params = list(params)
        if params and isinstance(params[0], dict):
            # The groups of another optimizer contain the options that were passed to its constructor.
            for name in ALL_GROUP_OPTIONS:
                if name not in self.defaults and all(group.get(name) for group in params):
                    self.defaults[name] = params[0][name]
        return params

    def _convert_tuple_options(self, group: Group) -> None:
        for key in self._binding.tuple_options.keys() & group.keys():
            if not isinstance(group[key], tuple | list):
                group[key] = checkpoints.to_builtin_value(group[key])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Validate a parameter group, and add it to the optimizer.

        Args:
            param_group: The parameters under "params", and the options that differ from the defaults.

        Raises:
            ValueError: If a value is out of range, or the group sets an option that applies to all groups.
        """
        if isinstance(param_group, dict) and param_group.keys() != {"params"}:
            self._convert_tuple_options(param_group)
            check_group(self._binding, self.defaults | param_group)
            for name in ALL_GROUP_OPTIONS:
                default = self.defaults.get(name)
                if (param_group.get(name, default) or None) != (default or None):
                    raise ValueError(
                        f"{name} acts on all groups at once; pass it to the optimizer, not to a group"
                    )
            self._clear_optimizer_wide_entries([param_group])
        super().add_param_group(param_group)

    def _clear_optimizer_wide_entries(self, groups: Sequence[Group]) -> None:
        """Set `norm_group` and `module` to None in `groups`, into which ZeRO copies every keyword."""
        for group in groups:
            for key, value in (("norm_group", self._norm_group), ("module", self._module)):
                if group.get(key) is not None:
                    if group[key] != value:
                        raise ValueError(f"{key} acts on all groups at once; pass it to the optimizer")
                    group[key] = None
