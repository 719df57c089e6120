"""Rules that keep row and column statistics in place of a full-size second moment."""

import math
from typing import Annotated

from talweg.graph.hyperparameters import NonNegative, Range, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import PerColumn, PerRow, Square
from talweg.ops import maximum, mean, minimum, resolution, sqrt
from talweg.rules.weight_decay import select_decayed_weights

__all__ = ["adafactor"]


@rule
def adafactor(
    x: Value, g: Value, r: PerRow, c: PerColumn, v: Square, *, t: Value,
    lr: NonNegative = 1e-2, beta2_decay: Annotated[float, Range(-math.inf, 0, "(]")] = -0.8,
    eps1: NonNegative | None = None, eps2: NonNegative = 1e-3, d: Annotated[float, Range(1)] = 1.0,
    weight_decay: Switch = 0.0, relative_step: bool = True, scale_parameter: bool = True,
    cautious_weight_decay: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adafactor: RMSProp whose second moment of a matrix is the product of a row and a column average.

        r ← β·r + (1 − β)·(row means of g²),  c likewise for columns,  with β = 1 − t^beta2_decay
        u = g / max(√v, eps1),  with v = r·c / max(mean r, eps1), or a full average of g² for a vector
        x ← x·(1 − lr·weight_decay) − max(eps2, rms x)·min(lr, 1 / √t)·u / max(1, rms u / d)

    `eps1=None` is the machine epsilon of float32, or of float64 for float64 weights.

    Source: Shazeer and Stern 2018.

    Elsewhere: this is torch's form. `relative_step=False` drops the bound 1 / √t and `scale_parameter=False`
    drops max(eps2, rms x); both together give the absolute lr that transformers' Trainer uses.
    """
    floor = resolution(1) if eps1 is None else eps1
    rate = t**beta2_decay
    if x.ndim >= 2:
        r = r + rate * (mean(g**2, axis=-1) - r)
        c = c + rate * (mean(g**2, axis=-2) - c)
        # The square roots are taken per row and per column, where r·c cannot overflow.
        inverse_root = sqrt(maximum(mean(r, axis=-2), floor) / r) * (1 / sqrt(c))
    else:
        v = v + rate * (g**2 - v)
        inverse_root = 1 / sqrt(v)
    update = g * minimum(inverse_root, 1 / floor)

    step_size = minimum(lr, 1 / sqrt(t)) if relative_step else lr
    if scale_parameter:
        step_size = step_size * maximum(eps2, sqrt(mean(x**2)))
    step = step_size / maximum(1, sqrt(mean(update**2)) / d) * update
    if weight_decay:
        step = step + lr * weight_decay * select_decayed_weights(x, update, cautious_weight_decay)
    return x - step, r, c, v
