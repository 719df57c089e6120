"""The built-in update rules.

In every rule, `x` is the weight, `g` is its gradient, and `t` is its step count, starting at 1. The other
positional arguments are state, which starts at zero. The keyword arguments are hyperparameters, whose
annotations give the allowed ranges. A rule returns the new weight and then each new state value.
"""

from talweg.graph.hyperparameters import format_suggestion
from talweg.graph.rule import Rule
from talweg.rules.adaptive import *  # noqa: F403
from talweg.rules.averaging import *  # noqa: F403
from talweg.rules.descent import *  # noqa: F403
from talweg.rules.factored import *  # noqa: F403
from talweg.rules.matrix import *  # noqa: F403
from talweg.rules.moments import *  # noqa: F403
from talweg.rules.parameter_free import *  # noqa: F403
from talweg.rules.signs import *  # noqa: F403
from talweg.rules.trust_ratios import *  # noqa: F403

RULES = {value.name: value for value in list(globals().values()) if isinstance(value, Rule)}
"""Every built-in rule, by name."""


def find(rule: str | Rule) -> Rule:
    """Look up a built-in rule by name.

    Args:
        rule: A key of `RULES` in any letter case, or a `Rule`, which is returned unchanged.

    Returns:
        The rule.

    Raises:
        TypeError: If `rule` is neither a string nor a `Rule`.
        ValueError: If no built-in rule has that name.
    """
    if isinstance(rule, Rule):
        return rule
    if not isinstance(rule, str):
        raise TypeError(f"expected a rule's name or a function decorated with @talweg.rule, got {rule!r}")
    if rule.lower() not in RULES:
        raise ValueError(f"there is no rule {rule!r}; {format_suggestion(rule, RULES)}")
    return RULES[rule.lower()]
