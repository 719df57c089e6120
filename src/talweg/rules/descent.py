"""Gradient descent, with and without momentum."""

from talweg.graph.hyperparameters import Fraction, NonNegative, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import Moment
from talweg.ops import where

__all__ = ["momentum", "nag", "sgd"]


@rule
def sgd(x: Value, g: Value, *, lr: NonNegative = 1e-3) -> Value:
    """Gradient descent: a step against the gradient.

        x ← x − lr·g

    Source: Cauchy 1847; on samples, Robbins and Monro 1951.

    Elsewhere: textbooks sum the gradients of a batch and libraries average them.
    Summing k samples equals averaging them at k·lr.
    """
    return x - lr * g


@rule
def momentum(
    x: Value, g: Value, m: Moment, *, t: Value,
    lr: NonNegative = 1e-3, momentum: Switch = 0.9, dampening: Fraction = 0.0,
    nesterov: bool = False, lr_inside: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Heavy-ball momentum: a step along the decaying sum of past gradients.

        m ← μ·m + (1 − dampening)·g,  but m ← g on the first step
        x ← x − lr·m

    Source: Polyak 1964.

    Elsewhere: this is torch's SGD. Keras and Sutskever et al. 2013 keep lr inside the velocity,
    v ← μ·v − lr·g and x ← x + v, as `lr_inside=True` does. The two differ only when lr changes.
    """
    if not momentum and not lr_inside:
        return sgd(x, g, lr=lr), m
    increment = -lr * g if lr_inside else g
    m = where(t == 1, increment, momentum * m + (1 - dampening) * increment)
    update = increment + momentum * m if nesterov else m
    x = x + update if lr_inside else x - lr * update
    return x, m


@rule
def nag(
    x: Value, g: Value, u: Moment, *, lr: NonNegative = 1e-3, momentum: NonNegative = 0.9
) -> tuple[Value, ...]:
    """Nesterov's accelerated gradient: momentum, with the gradient computed at the look-ahead point.

        v ← μ·v − lr·∇f(θ + μ·v)
        θ ← θ + v

    The training weights are the look-ahead point x = θ + u, with u = μ·v. The evaluation weights are θ.

    Source: Nesterov 1983, in the form of Sutskever et al. 2013.

    Elsewhere: torch's `nesterov=True` also stores the look-ahead point, with lr outside the velocity,
    and does not expose θ.
    """
    u = momentum * (u - lr * g)
    return x + (u - lr * g), u


@nag.reports
def _compute_iterate(x: Value, u: Value) -> Value:
    return x - u
