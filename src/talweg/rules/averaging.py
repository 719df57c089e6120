"""Rules whose evaluation weights are an average of their iterates."""

from typing import Annotated

from talweg.graph.hyperparameters import Decay, NonNegative, Range, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import Scalar, Square
from talweg.ops import maximum, sqrt, where
from talweg.rules.weight_decay import select_decayed_weights

__all__ = ["asgd", "schedule_free_adamw"]


@rule
def schedule_free_adamw(
    x: Value, g: Value, z: Value, v: Square, lr_max: Scalar, weight_sum: Scalar, *, t: Value,
    lr: NonNegative = 2.5e-3, beta1: Annotated[float, Range(0, 1, "(]")] = 0.9, beta2: Decay = 0.999,
    eps: NonNegative = 1e-8, weight_decay: Switch = 0.0, warmup_steps: NonNegative = 0,
    r: float = 0.0, weight_lr_power: NonNegative = 2.0, cautious_weight_decay: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Schedule-free AdamW: an average of the iterates replaces momentum and learning rate decay.

        z ← z − γ·(g / (√v̂ + eps) + weight_decay·x),  with v̂ as in Adam and γ = lr·min(1, t / warmup_steps)
        θ ← θ + (z − θ)·w / Σw,  with w = tʳ·(the largest γ so far)^weight_lr_power
        x = β₁·θ + (1 − β₁)·z

    The training weights are x, where gradients are computed. The evaluation weights are the average θ.

    Source: Defazio et al. 2024.

    Elsewhere: this is the form of the authors' schedulefree package, which counts t per parameter group.
    Here t is per tensor, and does not advance when the tensor has no gradient.
    """
    step_lr = lr * t / maximum(t, warmup_steps)
    lr_max = maximum(lr_max, step_lr)
    iterate_weight = t**r * lr_max**weight_lr_power
    weight_sum = weight_sum + iterate_weight
    mix_factor = where(weight_sum > 0, iterate_weight / weight_sum, 0)

    v = beta2 * v + (1 - beta2) * g**2
    update = g / (sqrt(v / (1 - beta2**t)) + eps)
    if weight_decay:
        update = update + weight_decay * select_decayed_weights(x, update, cautious_weight_decay)
    z = where(t == 1, x, z)
    # θ is a function of x and z, so it is not stored.
    x = x + mix_factor * (z - x) - step_lr * (1 - beta1 * (1 - mix_factor)) * update
    return x, z - step_lr * update, v, lr_max, weight_sum


@schedule_free_adamw.reports
def _compute_average(x: Value, z: Value, *, beta1: Value) -> Value:
    return x + (1 / beta1 - 1) * (x - z)


@rule
def asgd(
    x: Value, g: Value, a: Value, eta: Scalar, mu: Scalar, *, t: Value,
    lr: NonNegative = 1e-2, lambd: NonNegative = 1e-4, alpha: NonNegative = 0.75,
    t0: Annotated[float, Range()] = 1e6,
) -> tuple[Value, ...]:  # fmt: skip
    """Averaged SGD: gradient descent with a decaying step size, and an average of the iterates after t₀.

        x ← x − η·(g + λ·x),  with η = lr / (1 + λ·lr·t)^α
        a ← a + μ·(x − a),  with μ = 1 / max(1, t − t₀)

    The training weights are x. The evaluation weights are the average a.

    Source: Polyak and Juditsky 1992.

    Elsewhere: this is torch's form, in which each step computes the η and μ of the next one.
    """
    x = x - where(t == 1, lr, eta) * (g + lambd * x)
    a = where((t == 1) | (mu == 1), x, a + mu * (x - a))
    return x, a, lr / (1 + lambd * lr * t) ** alpha, 1 / maximum(1, t - t0)


@asgd.reports
def _get_average(x: Value, a: Value) -> Value:
    return a
