"""Variants of Adam that scale each tensor's step by a statistic of the whole tensor."""

from typing import Annotated

from talweg.graph.hyperparameters import Decay, NonNegative, Range, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import Moment, Square
from talweg.ops import maximum, mean, minimum, norm, sqrt, where
from talweg.rules.weight_decay import select_decayed_weights

__all__ = ["lamb", "stable_adamw"]

type DecayLearningRate = Annotated[float | None, Range(0, ends="()")]


@rule
def lamb(
    x: Value, g: Value, m: Moment, v: Square, *, t: Value,
    lr: NonNegative = 1e-3, beta1: Decay = 0.9, beta2: Decay = 0.999, eps: NonNegative = 1e-6,
    weight_decay: Switch = 1e-2, bias_correction: bool = True, grad_averaging: bool = True,
    trust_clip: bool = False, always_adapt: bool = False, caution: bool = False,
    decoupled_decay: bool = False, decay_lr: DecayLearningRate = None,
    cautious_weight_decay: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """LAMB: AdamW's update, rescaled for each tensor to the norm of its weights.

        u = m̂ / (√v̂ + eps) + weight_decay·x,  with m̂ and v̂ as in Adam
        x ← x − lr·q·u,  with q = |x| / |u|, or 1 if either norm is 0

    Without weight decay q is 1, unless `always_adapt=True`. `trust_clip=True` limits q to 1.
    `decoupled_decay=True` decays x before the step, by lr·weight_decay, times lr / decay_lr if that is set.

    Source: You et al. 2020. `caution=True` is from Liang et al. 2024.

    Elsewhere: this is timm's form with `max_grad_norm=1`, which is the default of `optim.LAMB`.
    """
    m = beta1 * m + (1 - beta1 if grad_averaging else 1) * g
    v = beta2 * v + (1 - beta2) * g**2
    m_hat = m / (1 - beta1**t) if bias_correction else m
    v_hat = v / (1 - beta2**t) if bias_correction else v
    update = m_hat / (sqrt(v_hat) + eps)
    if caution:
        agrees = update * g > 0
        update = update * agrees / maximum(mean(agrees), 1e-3)
    if weight_decay:
        decay = weight_decay * select_decayed_weights(x, update, cautious_weight_decay)
        if decoupled_decay:
            x = x - (lr if decay_lr is None else lr**2 / decay_lr) * decay
        else:
            update = update + decay
    if not weight_decay and not always_adapt:
        return x - lr * update, m, v
    ratio = where((norm(x) > 0) & (norm(update) > 0), norm(x) / norm(update), 1)
    return x - lr * (minimum(ratio, 1) if trust_clip else ratio) * update, m, v


@rule
def stable_adamw(
    x: Value, g: Value, m: Moment, v: Square, *, t: Value,
    lr: NonNegative = 1e-3, beta1: Decay = 0.9, beta2: Decay = 0.99, eps: NonNegative = 1e-6,
    weight_decay: Switch = 1e-2, decay_lr: DecayLearningRate = None, cautious_weight_decay: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """StableAdamW: AdamW with a smaller learning rate for a tensor whose second moment lags its gradient.

        γ = lr / max(1, √mean(g² / max(v̂, eps²)))
        x ← x − γ·(m̂ / (√v̂ + eps) + weight_decay·x),  with m̂ and v̂ as in Adam

    With `decay_lr`, the decay is weight_decay·γ / decay_lr: it follows the schedule, but not lr's scale.

    Source: Wortsman et al. 2023.

    Elsewhere: this is the form of torch-optimi, which stores the moments with their bias corrected.
    """
    m = m + (1 - beta1) / (1 - beta1**t) * (g - m)
    v = v + (1 - beta2) / (1 - beta2**t) * (g**2 - v)
    step_size = lr / maximum(1, sqrt(mean(g**2 / maximum(v, eps**2))))
    update = m / (sqrt(v) + eps)
    if weight_decay:
        decay = weight_decay if decay_lr is None else weight_decay / decay_lr
        update = update + decay * select_decayed_weights(x, update, cautious_weight_decay)
    return x - step_size * update, m, v
