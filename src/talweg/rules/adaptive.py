"""Rules that give each weight its own step size."""

import math
from typing import Annotated

from talweg.graph.hyperparameters import Fraction, NonNegative, Range, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import Moment, Square
from talweg.ops import maximum, minimum, resolution, sign, sqrt, where

__all__ = ["adadelta", "adagrad", "count_scaled", "rmsprop", "rprop"]


@rule
def count_scaled(
    x: Value, g: Value, n: Value, *, lr: NonNegative = 1e-2, eps: NonNegative = 1e-6
) -> tuple[Value, ...]:
    """AdaGrad's precursor: each step is divided by the square root of the count of nonzero gradients.

        n ← n + [g ≠ 0]
        x ← x − lr·g / √(n + eps)

    Source: a simplified AdaGrad for teaching. It equals `eps_inside=True` when every |g| is 0 or 1.

    Elsewhere: torch, Keras and optax have no equivalent.
    """
    n = n + (g != 0)
    return x - lr * g / sqrt(n + eps), n


@rule
def adagrad(
    x: Value, g: Value, s: Square, *, t: Value,
    lr: NonNegative = 1e-2, lr_decay: NonNegative = 0.0, initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-10, eps_inside: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """AdaGrad: each step is divided by the square root of the sum of all squared gradients.

        s ← s + g²
        x ← x − lr·g / (√s + eps)

    Source: Duchi, Hazan and Singer 2011.

    Elsewhere: this is torch's form. optax and Keras divide by √(s + eps), as `eps_inside=True` does.
    """
    s = where(t == 1, initial_accumulator_value, s) + g**2
    decayed_lr = lr / (1 + (t - 1) * lr_decay)
    denominator = sqrt(s + eps) if eps_inside else sqrt(s) + eps
    return x - decayed_lr * g / denominator, s


@rule
def rprop(
    x: Value, g: Value, previous: Value, size: Value, *, t: Value,
    lr: NonNegative = 1e-2,
    eta_minus: Annotated[float, Range(0, 1, "()")] = 0.5,
    eta_plus: Annotated[float, Range(1, math.inf, "()")] = 1.2,
    step_min: NonNegative = 1e-6,
    step_max: Annotated[float, Range(0, math.inf)] = 50.0,
) -> tuple[Value, ...]:  # fmt: skip
    """RProp: a step size that grows while the gradient keeps its sign and shrinks when the sign changes.

        size ← size·η₊ if the sign is unchanged, size·η₋ if it changed, starting from lr
        x ← x − size·sign(g),  or no update if the sign changed

    Source: Riedmiller and Braun 1993, in the iRprop⁻ form of Igel and Hüsken 2000.

    Elsewhere: this is torch's form. optax 0.2.9 applies each update one step late.
    """
    sign_product = sign(g) * previous
    sign_changed = sign_product < 0
    factor = where(sign_product > 0, eta_plus, where(sign_changed, eta_minus, 1))
    size = where(t == 1, lr, size) * factor
    size = minimum(maximum(size, step_min), step_max)
    x = where(sign_changed, x, x - size * sign(g))
    previous = where(sign_changed, 0, g)
    return x, previous, size


@rule
def rmsprop(
    x: Value, g: Value, s: Square, m: Moment, mean: Value, power: Value, *,
    lr: NonNegative = 1e-2, alpha: Fraction = 0.99, eps: NonNegative = 1e-8, momentum: Switch = 0.0,
    centered: bool = False, eps_inside: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """RMSProp: each step is divided by the square root of a moving average of squared gradients.

        s ← α·s + (1 − α)·g²
        x ← x − lr·g / (√s + eps)

    `centered=True` divides by the standard deviation instead (Graves 2013).

    Source: Tieleman and Hinton 2012.

    Elsewhere: this is torch's form. optax and Keras divide by √(s + eps), as `eps_inside=True` does.
    An eps of 1e-6 inside the square root is comparable to 1e-3 outside it.
    """
    if centered:
        # `mean` and `power` need full precision, because `power - mean**2` cancels.
        mean = alpha * mean + (1 - alpha) * g
        power = alpha * power + (1 - alpha) * g**2
        second_moment = maximum(power - mean**2, resolution(power))
    else:
        s = alpha * s + (1 - alpha) * g**2
        second_moment = s
    denominator = sqrt(second_moment + eps) if eps_inside else sqrt(second_moment) + eps
    update = g / denominator
    if momentum:
        m = momentum * m + update
        update = m
    return x - lr * update, s, m, mean, power


@rule
def adadelta(
    x: Value, g: Value, s: Square, u: Square, *,
    lr: NonNegative = 1.0, rho: Fraction = 0.9, eps: NonNegative = 1e-6,
) -> tuple[Value, ...]:  # fmt: skip
    """Adadelta: RMSProp with the root mean square of recent updates as its learning rate.

        s ← ρ·s + (1 − ρ)·g²
        d = g·√(u + eps) / √(s + eps)
        u ← ρ·u + (1 − ρ)·d²
        x ← x − lr·d

    Source: Zeiler 2012.

    Elsewhere: the paper has no lr, which is lr = 1 here and in torch.
    eps sets the size of the first step, about √(eps / (1 − ρ)); with eps = 0 no weight changes.
    """
    s = rho * s + (1 - rho) * g**2
    d = g * sqrt((u + eps) / (s + eps))
    u = rho * u + (1 - rho) * d**2
    return x - lr * d, s, u
