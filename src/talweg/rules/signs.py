"""Rules whose update has the same magnitude for every weight."""

from typing import Annotated

from talweg.graph.hyperparameters import Fraction, NonNegative, Range, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import Moment
from talweg.ops import sign
from talweg.rules.weight_decay import select_decayed_weights

__all__ = ["lion"]


@rule
def lion(
    x: Value, g: Value, m: Moment, *,
    lr: NonNegative = 1e-4, beta1: Fraction = 0.9, beta2: Fraction = 0.99, weight_decay: Switch = 0.0,
    decay_lr: Annotated[float | None, Range(0, ends="()")] = None, cautious_weight_decay: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Lion: a step of exactly lr, in the direction of an interpolation of momentum and gradient.

        x ← x·(1 − lr·weight_decay) − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    With `decay_lr`, the decay is weight_decay·lr / decay_lr: it follows the schedule, but not lr's scale.

    Source: Chen et al. 2023.

    Elsewhere: this is the form of lion-pytorch, whose `decoupled_weight_decay=True` is decay_lr = the
    initial lr. optax's default weight_decay is 1e-3.
    """
    update = sign(beta1 * m + (1 - beta1) * g)
    if weight_decay:
        decay = weight_decay * (lr if decay_lr is None else lr / decay_lr)
        x = x - decay * select_decayed_weights(x, update, True) if cautious_weight_decay else x * (1 - decay)
    m = beta2 * m + (1 - beta2) * g
    return x - lr * update, m
