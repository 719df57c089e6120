"""The lab: compare optimizers on a model, and plot how they move.

The public names are imported on first use, because they need the `lab` extra and `talweg explain` does not.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from talweg.lab.comparison.images import digits, mnist
    from talweg.lab.comparison.language_model import text
    from talweg.lab.comparison.problem import Problem
    from talweg.lab.comparison.report import Comparison
    from talweg.lab.comparison.runner import compare

__all__ = ["Comparison", "Problem", "compare", "digits", "mnist", "text"]

_LAZY_MODULES = {
    "Comparison": "report",
    "Problem": "problem",
    "compare": "runner",
    "digits": "images",
    "mnist": "images",
    "text": "language_model",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.comparison.{_LAZY_MODULES[name]}"), name)
