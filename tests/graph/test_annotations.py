"""Rules whose annotations are `type` aliases, strings, or names imported under `TYPE_CHECKING`."""

import sys
from typing import Annotated, Literal

import numpy as np
import pytest

import talweg

type Beta = Annotated[float, talweg.Range(0, 1)]
type OptionalBeta = Beta | None
type Form = Literal["plain", "damped"]
type Velocity = talweg.Moment

DEFERRED_SOURCE = """
from typing import TYPE_CHECKING
import talweg
if TYPE_CHECKING:
    from talweg import Decay, Moment, Value
    from torch import Tensor

type Beta = Decay

@talweg.rule
def damped(x: Value, g: Tensor, m: Moment, *, beta: Decay = 0.5, other: Beta | None = None) -> Tensor:
    return x - m, beta * m + g

@damped.reports
def _(x: Value, m: Tensor) -> Tensor:
    return x + m
"""


@talweg.rule
def aliased(x, g, m: Velocity, *, beta: Beta = 0.5, other: OptionalBeta = None, form: Form = "plain"):
    return x - m, beta * m + g


def count_distinct_moments(rule):
    """Return how many values 8-bit storage leaves of 1,000 close ones. Full precision would keep all."""
    optimizer = talweg.ArrayOptimizer(np.zeros(1000, np.float32), rule, state_dtype="8bit")
    optimizer.step(np.linspace(1, 2, 1000, dtype=np.float32))
    return len(np.unique(optimizer.state_dict()["state"]["weights"]["m"]))


@pytest.mark.parametrize("options", [{"beta": 5}, {"other": 5}, {"form": "other"}])
def test_type_alias_keeps_its_range_or_choices(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        talweg.ArrayOptimizer(np.zeros(3), aliased, **options)


def test_type_alias_keeps_its_state_kind():
    assert count_distinct_moments(aliased) < 20


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_annotations_may_name_type_checking_imports(header):
    if not header and sys.version_info < (3, 14):
        pytest.skip("annotations are deferred from Python 3.14")
    namespace = {"__name__": "deferred"}
    exec(header + DEFERRED_SOURCE, namespace)
    assert count_distinct_moments(namespace["damped"]) < 20
    for name in ("beta", "other") if sys.version_info >= (3, 14) else ("beta",):
        with pytest.raises(ValueError, match=rf"{name} must be in \[0, 1\)"):
            talweg.ArrayOptimizer(np.zeros(3), namespace["damped"], **{name: 5})
