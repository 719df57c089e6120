"""Rules that estimate their own learning rate."""

import math
from typing import Annotated

from talweg.graph.hyperparameters import Decay, NonNegative, Range, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import Global, Moment, Square
from talweg.ops import global_sum, maximum, minimum, sqrt, where
from talweg.rules.weight_decay import select_decayed_weights, validate_coupled_decay

__all__ = ["prodigy"]

type Positive = Annotated[float, Range(0, math.inf, "()")]


@rule
def prodigy(
    x: Value, g: Value, m: Moment, v: Square, s: Value, x0: Value,
    d: Global, d_max: Global, d_numerator: Global, k: Global, *, t: Value,
    lr: NonNegative = 1.0, beta1: Annotated[float, Range(0, 1, "[)", off_at_zero=True)] = 0.9,
    beta2: Decay = 0.999, beta3: Decay | None = None, eps: Positive = 1e-8, weight_decay: Switch = 0.0,
    decouple: bool = True, use_bias_correction: bool = False, safeguard_warmup: bool = False,
    d0: Positive = 1e-6, d_coef: Positive = 1.0, growth_rate: Annotated[float, Range(1)] = math.inf,
    cautious_weight_decay: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Prodigy: Adam with a learning rate of lr·d, where d estimates the distance from x₀ to the solution.

        m and v are Adam's moments of d·g,  and h = d·lr
        s ← β₃·s + (d / d₀)·h·g
        n ← β₃·n + (d / d₀)·h·Σ g·(x₀ − x)
        d ← max(d, d_coef·n / Σ|s|),  with both sums over all tensors
        x ← x − h·(m / (√v + d·eps) + weight_decay·x)

    Keep lr at 1, times a schedule. β₃ defaults to √β₂. A group with lr = 0 keeps its state.

    Source: Mishchenko and Defazio 2024.

    Elsewhere: this is the form of the authors' prodigyopt, which needs every nonzero lr to be equal.
    """
    if not decouple:
        validate_coupled_decay(cautious_weight_decay, "decouple")
        g = g + weight_decay * x if weight_decay else g
    # k counts the steps that have changed the weights. Until then, they may still be loaded or edited.
    x0 = where((k == 0) | (t == 1), x, x0)
    d, d_max = where(k == 0, d0, d), where(k == 0, d0, d_max)
    h = d * lr
    if use_bias_correction:
        h = h * sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1))

    is_active = lr > 0
    decay = sqrt(beta2) if beta3 is None else beta3
    s = where(is_active, decay, 1) * s + is_active * d / d0 * (d if safeguard_warmup else h) * g
    v = where(is_active, beta2, 1) * v + is_active * (1 - beta2) * (d * g) ** 2
    numerator = decay * d_numerator + global_sum(d / d0 * h * (g * (x0 - x)))
    denominator = global_sum(is_active * abs(s))
    is_step = denominator != 0
    d_max = where(is_step, maximum(d_max, d_coef * numerator / denominator), d_max)
    new_d = where(is_step, where(d == d0, d_max, minimum(d_max, d * growth_rate)), d)

    if beta1:
        m = where(is_active, beta1, 1) * m + is_active * (1 - beta1) * d * g
    update = (m if beta1 else new_d * g) / (sqrt(v) + new_d * eps)
    if weight_decay and decouple:
        update = update + weight_decay * select_decayed_weights(x, update, cautious_weight_decay)
    d_numerator = where(is_step, numerator, d_numerator)
    return x - is_step * h * update, m, v, s, x0, new_d, d_max, d_numerator, k + is_step
