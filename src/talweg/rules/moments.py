"""Adam and its variants: a moving average of the gradient, divided by an estimate of its magnitude."""

from typing import Literal

from talweg.graph.hyperparameters import Decay, NonNegative, Switch
from talweg.graph.node import Node as Value
from talweg.graph.rule import rule
from talweg.graph.state_kinds import Moment, Scalar, Square
from talweg.ops import exp, log, maximum, minimum, sqrt, where
from talweg.rules.weight_decay import select_decayed_weights, validate_coupled_decay

__all__ = ["adam", "adamax", "adamw", "ademamix", "nadam", "radam", "sparse_adam"]


@rule
def adam(
    x: Value, g: Value, m: Moment, v: Square, v_max: Square, *, t: Value,
    lr: NonNegative = 1e-3, beta1: Decay = 0.9, beta2: Decay = 0.999, eps: NonNegative = 1e-8,
    amsgrad: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Adam: momentum and RMSProp together, each with a correction for its initial bias toward zero.

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        x ← x − lr·m̂ / (√v̂ + eps),  with m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ)

    `amsgrad=True` divides by the largest v so far (Reddi, Kale and Kumar 2018).

    Source: Kingma and Ba 2015.

    Elsewhere: this is the form of torch and optax. Keras and scikit-learn add eps before correcting v.
    """
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    v_max = maximum(v_max, v) if amsgrad else v_max
    m_hat = m / (1 - beta1**t)
    v_hat = (v_max if amsgrad else v) / (1 - beta2**t)
    return x - lr * m_hat / (sqrt(v_hat) + eps), m, v, v_max


adamw = adam.with_defaults(
    "adamw",
    """AdamW: Adam with decoupled weight decay, which shrinks the weights and does not enter the moments.

        x ← x·(1 − lr·weight_decay),  and then Adam's step

    Source: Loshchilov and Hutter 2019.

    Elsewhere: this is torch's form. The paper scales the decay by the schedule alone, not by lr.
    """,
    weight_decay=1e-2,
    decoupled_weight_decay=True,
)


@rule
def nadam(
    x: Value, g: Value, m: Moment, v: Square, product: Scalar, *, t: Value,
    lr: NonNegative = 2e-3, beta1: Decay = 0.9, beta2: Decay = 0.999, eps: NonNegative = 1e-8,
    momentum_decay: NonNegative = 4e-3, form: Literal["dozat", "ruder", "constant"] = "dozat",
) -> tuple[Value, ...]:  # fmt: skip
    """NAdam: Adam with Nesterov's look-ahead in its first moment.

        m̂ = μₜ₊₁·m / (1 − μ₁⋯μₜ₊₁) + (1 − μₜ)·g / (1 − μ₁⋯μₜ)
        μₜ = β₁·(1 − 0.96^(t·momentum_decay) / 2)
        x ← x − lr·m̂ / (√v̂ + eps),  with m, v and v̂ as in Adam

    Source: Dozat 2016.

    Elsewhere: this is torch's form, and Keras's with momentum_decay = 1. `form="constant"` is optax's,
    with μ = β₁. `form="ruder"` is the simplified form: m̂ = (β₁·m + (1 − β₁)·g) / (1 − β₁ᵗ).
    """
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    if form == "dozat":
        mu = beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))
        mu_next = beta1 * (1 - 0.5 * 0.96 ** ((t + 1) * momentum_decay))
        product = where(t == 1, 1, product) * mu
        m_hat = mu_next / (1 - product * mu_next) * m + (1 - mu) / (1 - product) * g
    else:
        correction_step = t + 1 if form == "constant" else t
        m_hat = beta1 / (1 - beta1**correction_step) * m + (1 - beta1) / (1 - beta1**t) * g
    v_hat = v / (1 - beta2**t)
    return x - lr * m_hat / (sqrt(v_hat) + eps), m, v, product


@rule
def adamax(
    x: Value, g: Value, m: Moment, u: Square, *, t: Value,
    lr: NonNegative = 2e-3, beta1: Decay = 0.9, beta2: Decay = 0.999, eps: NonNegative = 1e-8,
) -> tuple[Value, ...]:  # fmt: skip
    """Adamax: Adam with a decaying maximum in place of the root mean square.

        m ← β₁·m + (1 − β₁)·g
        u ← max(β₂·u, |g| + eps)
        x ← x − lr·m / ((1 − β₁ᵗ)·u)

    Source: Kingma and Ba 2015, section 7.

    Elsewhere: this is torch's form. The paper has no eps.
    """
    m = beta1 * m + (1 - beta1) * g
    u = maximum(beta2 * u, abs(g) + eps)
    return x - lr / (1 - beta1**t) * m / u, m, u


@rule
def radam(
    x: Value, g: Value, m: Moment, v: Square, *, t: Value,
    lr: NonNegative = 1e-3, beta1: Decay = 0.9, beta2: Decay = 0.999, eps: NonNegative = 1e-8,
) -> tuple[Value, ...]:  # fmt: skip
    """RAdam: Adam with a correction for the high variance of the second moment in early steps.

        ρ∞ = 2 / (1 − β₂) − 1,  ρ = ρ∞ − 2t·β₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2)·ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)·ρ))
        x ← x − lr·m̂·r·√(1 − β₂ᵗ) / (√v + eps) once ρ > 5,  and x − lr·m̂ before

    Source: Liu et al. 2020.

    Elsewhere: this is torch's form. The paper switches at ρ > 4.
    """
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * t * beta2**t / (1 - beta2**t)
    r = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    scale = where(rho > 5, r * sqrt(1 - beta2**t) / (sqrt(v) + eps), 1)
    return x - lr / (1 - beta1**t) * m * scale, m, v


@rule(sparse=True)
def sparse_adam(
    x: Value, g: Value, m: Moment, v: Square, *, t: Value,
    lr: NonNegative = 1e-3, beta1: Decay = 0.9, beta2: Decay = 0.999, eps: NonNegative = 1e-8,
) -> tuple[Value, ...]:  # fmt: skip
    """SparseAdam: Adam on only the entries that a sparse gradient lists. A dense gradient lists all.

        x ← x − lr·√(1 − β₂ᵗ) / (1 − β₁ᵗ)·m / (√v + eps),  with m and v as in Adam

    The other entries keep their weights and moments. t counts the steps of the whole tensor.

    Source: Kingma and Ba 2015, section 2, applied lazily.

    Elsewhere: this is torch's form. Unlike `adam`, it adds eps before correcting v.
    """
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    step_size = lr * sqrt(1 - beta2**t) / (1 - beta1**t)
    return x - step_size * m / (sqrt(v) + eps), m, v


@rule
def ademamix(
    x: Value, g: Value, m: Moment, v: Square, slow: Value, *, t: Value,
    lr: NonNegative = 1e-3, beta1: Decay = 0.9, beta2: Decay = 0.999, beta3: Decay = 0.9999,
    alpha: NonNegative = 5.0, t_alpha_beta3: NonNegative | None = None, eps: NonNegative = 1e-8,
    weight_decay: Switch = 0.0, weight_decouple: bool = False, fixed_decay: bool = False,
    cautious_weight_decay: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """AdEMAMix: Adam with a second, much slower average of the gradient added to its first moment.

        slow ← β₃·slow + (1 − β₃)·g
        x ← x − lr·(m̂ + α·slow) / (√v̂ + eps),  with m̂ and v̂ as in Adam

    Over the first `t_alpha_beta3` steps, α rises linearly from 0, and β₃'s half-life from that of β₁.

    Source: Pagliardini, Ablin and Grangier 2024.

    Elsewhere: this is the form of pytorch_optimizer. The paper's decay is `weight_decouple=True`, which
    subtracts lr·weight_decay·x, or weight_decay·x with `fixed_decay=True`.
    """
    if not weight_decouple:
        validate_coupled_decay(cautious_weight_decay, "weight_decouple")
        g = g + weight_decay * x if weight_decay else g
    alpha_t: Value | float = alpha
    beta3_t: Value | float = beta3
    if t_alpha_beta3 is not None:
        progress = t / maximum(t, t_alpha_beta3)
        alpha_t = progress * alpha
        beta3_t = minimum(beta3, exp(1 / ((1 - progress) / log(beta1) + progress / log(beta3))))
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    slow = slow + (1 - beta3_t) * (g - slow)  # in full precision: its changes are too small to compress
    update = (m / (1 - beta1**t) + alpha_t * slow) / (sqrt(v / (1 - beta2**t)) + eps)
    step = lr * update
    if weight_decay and weight_decouple:
        decay = weight_decay if fixed_decay else lr * weight_decay
        step = step + decay * select_decayed_weights(x, update, cautious_weight_decay)
    return x - step, m, v, slow
