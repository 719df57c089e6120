"""Finding a talweg optimizer inside the wrappers of other libraries."""

from typing import Any

from talweg.optim.base import RuleOptimizer


def find_rule_optimizer(optimizer: Any) -> RuleOptimizer | None:
    """Return the talweg optimizer inside the wrappers of Accelerate, Lightning and ZeRO, or None."""
    while optimizer is not None:
        attributes = vars(optimizer)
        # Lightning's wrapper inherits from the optimizer's class, but has none of its attributes.
        if isinstance(optimizer, RuleOptimizer) and "param_groups" in attributes:
            return optimizer
        optimizer = attributes.get("optimizer") or attributes.get("_optimizer") or attributes.get("optim")
    return None
