"""Creation of a PyTorch optimizer class from a rule."""

import abc
import copyreg
import functools
import inspect
from typing import Any, ClassVar, cast, override

from talweg.engine.param_groups import Group, RuleBinding, validate_tuple
from talweg.graph.rule import Rule
from talweg.optim.base import Params, RuleOptimizer
from talweg.rules import RULES, find

_IGNORED_OPTIONS = ("foreach", "fused", "capturable")
_BETA_NAMES = ("beta1", "beta2")


def from_rule(rule: Rule | str) -> type[Any]:
    """Return a `torch.optim.Optimizer` subclass that steps with `rule` and accepts the common options.

    The constructor takes the parameters or a module, and then the rule's hyperparameters under the rule's
    names. If the rule has `beta1` and `beta2`, the constructor and the groups also accept `betas`. The state
    keys are "step" and the names of the rule's states.

    Args:
        rule: a rule, or the name of a built-in rule.

    Returns:
        The class. Repeated calls with one rule return the same class.

    Raises:
        TypeError: if `rule` is neither a rule nor a string.
        ValueError: if no built-in rule has that name.
    """
    return _create_class(find(rule))


class _BetasGroup(dict[str, Any]):
    """A parameter group in which "betas" is an alias that reads and writes "beta1" and "beta2".

    Schedulers such as OneCycleLR use the alias. Iteration does not yield it, so checkpoints do not store it.
    """

    def __init__(self, entries: Group) -> None:
        super().__init__()
        self.update(entries)

    def __missing__(self, key: str) -> Any:
        if key != "betas":
            raise KeyError(key)
        return self["beta1"], self["beta2"]

    @override
    def __contains__(self, key: object) -> bool:
        return super().__contains__("beta1" if key == "betas" else key)

    @override
    def __setitem__(self, key: str, value: Any) -> None:
        if key == "betas":
            super().update(zip(_BETA_NAMES, validate_tuple(key, value)))
        else:
            super().__setitem__(key, value)

    @override
    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    @override
    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if super().__contains__("betas"):
            self["betas"] = self.pop("betas")


class _RuleClass(abc.ABCMeta):
    """The metaclass of generated classes, which have no importable name and so are pickled by rule."""


class _GeneratedOptimizer(RuleOptimizer, metaclass=_RuleClass):
    _signature: ClassVar[inspect.Signature]
    _has_betas: ClassVar[bool]

    def __init__(self, params: Params, *args: Any, **kwargs: Any) -> None:
        arguments = self._signature.bind(params, *args, **kwargs).arguments
        options = {
            name: value
            for name, value in arguments.get("options", {}).items()
            if name not in _IGNORED_OPTIONS
        }
        defaults = {
            name: arguments.get(name, hyperparameter.default)
            for name, hyperparameter in self._binding.rule.hyperparameters.items()
        }
        defaults["differentiable"] = options.pop("differentiable", False)
        if self._has_betas:
            defaults = _BetasGroup(defaults)
            if "betas" in arguments:
                if arguments.keys() & _BETA_NAMES:
                    raise TypeError(
                        f"{type(self).__name__}() takes either betas, or beta1 and beta2, not both"
                    )
                defaults["betas"] = arguments["betas"]
        super().__init__(params, defaults, **options)

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._has_betas and isinstance(param_group, dict) and not isinstance(param_group, _BetasGroup):
            param_group = _BetasGroup(param_group)
        super().add_param_group(param_group)

    @override
    def _check_can_step(self) -> None:
        super()._check_can_step()
        if self._has_betas:
            # A plain dict that was appended to `param_groups` has no alias, so copy its values.
            for group in self.param_groups:
                if type(group) is dict and "betas" in group:
                    group.update(zip(_BETA_NAMES, validate_tuple("betas", group["betas"])))

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if self._has_betas:
            state["param_groups"] = list(map(_BetasGroup, state["param_groups"]))
            if "defaults" in state:
                state["defaults"] = _BetasGroup(state["defaults"])
        super().__setstate__(state)


@functools.cache
def _create_class(rule: Rule) -> type[RuleOptimizer]:
    has_betas = rule.hyperparameters.keys() >= set(_BETA_NAMES) and "betas" not in rule.hyperparameters
    signature = _create_signature(rule, has_betas)
    hyperparameters = rule.declared_hyperparameters
    attributes = {
        "__doc__": rule.__doc__,
        "__module__": __name__,
        "__signature__": signature,
        "_signature": signature,
        "_has_betas": has_betas,
        "_binding": RuleBinding(rule, allow_negative_lr=True),
        "_checkpoint_invariant_options": tuple(
            name for name in hyperparameters if hyperparameters[name].range is None
        ),
    }
    class_name = rule.name.title().replace("_", "")
    return cast(type[RuleOptimizer], _RuleClass(class_name, (_GeneratedOptimizer,), attributes))


def _create_signature(rule: Rule, has_betas: bool) -> inspect.Signature:
    create_parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [create_parameter("params")]
    for name, hyperparameter in rule.hyperparameters.items():
        parameters.append(create_parameter(name, default=hyperparameter.default))
    if has_betas:
        default_betas = tuple(rule.hyperparameters[name].default for name in _BETA_NAMES)
        parameters.append(inspect.Parameter("betas", inspect.Parameter.KEYWORD_ONLY, default=default_betas))
    return inspect.Signature([*parameters, inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)])


def _reduce_class(cls: Any) -> Any:
    if "_signature" in vars(cls):
        rule: Rule = cls._binding.rule
        return from_rule, (rule.name if RULES.get(rule.name) is rule else rule,)
    return cls.__qualname__  # a subclass that was defined by a class statement


copyreg.pickle(_RuleClass, _reduce_class)


def _blank(rule: Rule) -> RuleOptimizer:
    """Return an uninitialized optimizer. Pickles saved by talweg 0.1 refer to this function by name."""
    return object.__new__(_create_class(rule))
