"""Neural-network optimizers, written once and compiled to one fused pass.

PyTorch users start at `talweg.optim`, NumPy users at `ArrayOptimizer` and `minimize`,
and authors of a new algorithm at `rule`. Importing this package does not import PyTorch.
"""

from talweg import ops, rules, schedules
from talweg.arrays.minimize import minimize
from talweg.arrays.optimizer import ArrayOptimizer
from talweg.arrays.scipy import scipy_method
from talweg.graph.errors import RuleError
from talweg.graph.hyperparameters import Decay, Fraction, NonNegative, Range, Static, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import Rule, rule
from talweg.graph.state_kinds import (
    ColumnMatrix,
    Global,
    Moment,
    PerColumn,
    PerRow,
    RowMatrix,
    Scalar,
    Square,
)

__all__ = [
    "ArrayOptimizer",
    "ColumnMatrix",
    "Decay",
    "Fraction",
    "Global",
    "Moment",
    "NonNegative",
    "PerColumn",
    "PerRow",
    "Range",
    "RowMatrix",
    "Rule",
    "RuleError",
    "Scalar",
    "Square",
    "Static",
    "Switch",
    "Value",
    "minimize",
    "ops",
    "rule",
    "rules",
    "schedules",
    "scipy_method",
]
