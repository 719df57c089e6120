"""Rules that update a weight matrix as a whole. Each applies AdamW to the tensors that it does not take.

`use_muon` selects the branch: True for the matrix rule, False for AdamW, and None for the matrix rule on
every tensor of two or more dimensions.
"""

from typing import Literal

from talweg.graph.hyperparameters import Decay, NonNegative, Static, Switch
from talweg.graph.node import Node as Value
from talweg.graph.node import Operand
from talweg.graph.rule import rule
from talweg.graph.state_kinds import ColumnMatrix, Moment, PerColumn, PerRow, RowMatrix, Scalar, Square
from talweg.ops import (
    POLAR_EXPRESS,
    eigh,
    maximum,
    norm,
    orthogonalize,
    qr,
    sorting_permutation,
    sqrt,
    sum,
    where,
)
from talweg.rules.moments import adam

__all__ = ["muon", "normuon", "soap"]

type Branch = Literal[True, False] | None
type LearningRateAdjustment = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None

_CONVERGENT_COEFFICIENTS = (1.875, -1.25, 0.375)  # the limit of the Polar Express sequence
_MAX_ITERATION_COUNT = 99


def _expand_coefficients(ns_coefficients: Static, ns_steps: Static) -> tuple[tuple[float, ...], ...]:
    """Return one triple per Newton-Schulz iteration, or raise `ValueError` if an argument is invalid."""
    if type(ns_steps) is not int or not 0 <= ns_steps <= _MAX_ITERATION_COUNT:
        raise ValueError(f"ns_steps must be an integer from 0 to {_MAX_ITERATION_COUNT}, got {ns_steps!r}")
    if ns_coefficients == "polar_express":
        return (POLAR_EXPRESS + (_CONVERGENT_COEFFICIENTS,) * ns_steps)[:ns_steps]
    is_triple = isinstance(ns_coefficients, tuple) and len(ns_coefficients) == 3
    if not is_triple or not all(isinstance(value, int | float) for value in ns_coefficients):
        raise ValueError(
            f"ns_coefficients must be 'polar_express' or a tuple of exactly 3 values, got {ns_coefficients!r}"
        )
    return (ns_coefficients,) * ns_steps


def _is_matrix_branch(x: Value, use_muon: Branch) -> bool:
    return x.ndim >= 2 if use_muon is None else use_muon


def _compute_lr_scale(x: Value, adjust_lr_fn: LearningRateAdjustment) -> Value:
    rows, columns = x.shape[-2:]
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * sqrt(maximum(rows, columns))
    return sqrt(rows / columns if adjust_lr_fn == "spectral_unclamped" else maximum(1, rows / columns))


def _compute_adam_update(
    g: Value, m: Value, v: Value, t: Value, lr: Operand, beta1: float, beta2: float, eps: Operand
) -> tuple[Value, Value, Value]:
    """Return the amount that Adam subtracts from the weight, and its new moments."""
    negated_update, m, v, _ = adam(0, g, m, v, 0, t=t, lr=lr, beta1=beta1, beta2=beta2, eps=eps)
    return -negated_update, m, v


def _add_decay(update: Value, x: Value, lr: Operand, weight_decay: float, is_cautious: bool) -> Value:
    if not weight_decay:
        return update
    decay = lr * weight_decay * x
    return update + (where(update * x >= 0, decay, 0) if is_cautious else decay)


def _rotate(a: Value, left: Value | None, right: Value | None) -> Value:
    """Return leftᵀ·a·right. None stands for the identity."""
    a = a if left is None else left.T @ a
    return a if right is None else a @ right


def _rotate_back(a: Value, left: Value | None, right: Value | None) -> Value:
    return _rotate(a, None if left is None else left.T, None if right is None else right.T)


def _refresh_basis(matrix: Value, basis: Value | None) -> tuple[Value | None, Value | None]:
    """Return `basis` after one power iteration, and the permutation that first sorts it by eigenvalue."""
    if basis is None:
        return None, None
    product = matrix @ basis
    order = sorting_permutation(-sum(basis * product, axis=-2))
    return qr(product @ order)[0], order


@rule(flatten=True)
def muon(
    x: Value, g: Value, m: Moment, adamw_m: Moment, adamw_v: Square, *, t: Value, cautious_weight_decay: bool,
    lr: NonNegative = 1e-3, weight_decay: Switch = 0.1, momentum: NonNegative = 0.95, nesterov: bool = True,
    ns_coefficients: Static = "polar_express", eps: NonNegative = 1e-7, ns_steps: Static = 5,
    adjust_lr_fn: LearningRateAdjustment = "match_rms_adamw", use_muon: Branch = None,
    adamw_beta1: Decay = 0.9, adamw_beta2: Decay = 0.95, adamw_eps: NonNegative = 1e-8,
) -> tuple[Value, ...]:  # fmt: skip
    """Muon: momentum whose singular values are all replaced by about 1.

        m ← μ·m + (1 − μ)·g
        X = orthogonalize(μ·m + (1 − μ)·g)
        x ← x·(1 − lr·weight_decay) − lr·s·X,  with s = 0.2·√max(rows, columns)

    That `s` lets Muon and AdamW share one learning rate. Vectors, and all tensors if `use_muon=False`, take
    AdamW's step.

    Source: Jordan et al. 2024; s is from Liu et al. 2025, and the coefficients from Amsel et al. 2025.

    Elsewhere: torch's defaults are ns_coefficients=(3.4445, -4.775, 2.0315) and adjust_lr_fn="original".
    """
    if _is_matrix_branch(x, use_muon):
        m = momentum * m + (1 - momentum) * g
        direction = momentum * m + (1 - momentum) * g if nesterov else m
        direction = orthogonalize(direction, _expand_coefficients(ns_coefficients, ns_steps), eps)
        update = lr * _compute_lr_scale(x, adjust_lr_fn) * direction
    else:
        update, adamw_m, adamw_v = _compute_adam_update(
            g, adamw_m, adamw_v, t, lr, adamw_beta1, adamw_beta2, adamw_eps
        )
    return x - _add_decay(update, x, lr, weight_decay, cautious_weight_decay), m, adamw_m, adamw_v


@rule(flatten=True)
def normuon(
    x: Value, g: Value, m: Moment, v: PerRow, adamw_m: Moment, adamw_v: Square, *, t: Value,
    cautious_weight_decay: bool, lr: NonNegative = 1e-3, weight_decay: Switch = 0.1,
    momentum: NonNegative = 0.95, beta2: Decay = 0.95, nesterov: bool = True,
    ns_coefficients: Static = "polar_express", eps: NonNegative = 1e-10, ns_steps: Static = 5,
    adjust_lr_fn: LearningRateAdjustment = "match_rms_adamw", use_muon: Branch = None,
    adamw_beta1: Decay = 0.9, adamw_beta2: Decay = 0.95, adamw_eps: NonNegative = 1e-8,
) -> tuple[Value, ...]:  # fmt: skip
    """NorMuon: Muon with an adaptive step size for each row, so that every neuron moves about as far.

        v ← β₂·v + (1 − β₂)·(mean of X² in each row),  with X as in Muon
        V = X / (√v + eps)
        x ← x·(1 − lr·weight_decay) − lr·s·V·‖X‖ / ‖V‖,  with s as in Muon

    Vectors, and all tensors if `use_muon=False`, take AdamW's step.

    Source: Li et al. 2025 (arXiv 2510.05491).

    Elsewhere: pytorch_optimizer uses torch's coefficients and adjust_lr_fn="original".
    """
    if _is_matrix_branch(x, use_muon):
        m = momentum * m + (1 - momentum) * g
        direction = momentum * m + (1 - momentum) * g if nesterov else m
        direction = orthogonalize(direction, _expand_coefficients(ns_coefficients, ns_steps))
        row_norms = norm(direction, axis=-1)
        v = beta2 * v + (1 - beta2) * row_norms**2 / x.shape[-1]
        row_scales = where(v == 0, 0, 1 / (sqrt(v) + eps))
        norm_ratio = norm(row_norms, axis=-2) / maximum(norm(row_norms * row_scales, axis=-2), 1e-30)
        update = lr * _compute_lr_scale(x, adjust_lr_fn) * norm_ratio * row_scales * direction
    else:
        update, adamw_m, adamw_v = _compute_adam_update(
            g, adamw_m, adamw_v, t, lr, adamw_beta1, adamw_beta2, adamw_eps
        )
    return x - _add_decay(update, x, lr, weight_decay, cautious_weight_decay), m, v, adamw_m, adamw_v


@rule(flatten=True)
def soap(
    x: Value, g: Value, m: Moment, v: Square, left: RowMatrix, right: ColumnMatrix, left_basis: RowMatrix,
    right_basis: ColumnMatrix, row_mask: PerRow, column_mask: PerColumn, count: Scalar, *, t: Value,
    cautious_weight_decay: bool,
    lr: NonNegative = 3e-3, beta1: Decay = 0.95, beta2: Decay = 0.95, shampoo_beta: Decay | None = None,
    weight_decay: Switch = 1e-2, precondition_frequency: Static = 10, eps: NonNegative = 1e-8,
    sides: Literal["both", "left", "right"] = "both", use_muon: Branch = None,
) -> tuple[Value, ...]:  # fmt: skip
    """SOAP: Adam in the eigenbasis of Shampoo's preconditioner.

        U = Adam's step for the gradient Q_Lᵀ·g·Q_R
        x ← x·(1 − lr·weight_decay) − Q_L·U·Q_Rᵀ
        L ← β₂·L + (1 − β₂)·g·gᵀ,  R ← β₂·R + (1 − β₂)·gᵀ·g

    The first nonzero gradient only sets Q_L and Q_R to the eigenvectors of L and R. After that, one power
    iteration refreshes them every `precondition_frequency` steps. `sides="left"` keeps Q_R at the identity,
    and "right" Q_L. Vectors, and all tensors if `use_muon=False`, take AdamW's step.

    Source: Vyas et al. 2024.

    Elsewhere: this is pytorch_optimizer's form, except that it decays the weight after the step.
    """
    if type(precondition_frequency) is not int or precondition_frequency < 1:
        raise ValueError(f"precondition_frequency must be a positive integer, got {precondition_frequency!r}")
    if not _is_matrix_branch(x, use_muon):
        update, m, v = _compute_adam_update(g, m, v, t, lr, beta1, beta2, eps)
        new_x = x - _add_decay(update, x, lr, weight_decay, cautious_weight_decay)
        return new_x, m, v, left, right, left_basis, right_basis, row_mask, column_mask, count

    is_first = count == 0
    rate, k = where(is_first, 0, lr), maximum(count, 1)
    bases = None if sides == "right" else left_basis, None if sides == "left" else right_basis
    rotated = _rotate(g, *bases) * ~is_first
    update, m, v = _compute_adam_update(rotated, m, v, k, rate, beta1, beta2, eps / sqrt(1 - beta2**k))
    # Adam would amplify the rounding errors in rows and columns that have never had a gradient.
    row_mask = maximum(row_mask, sum(abs(g), axis=-1) != 0)
    column_mask = maximum(column_mask, sum(abs(g), axis=-2) != 0)
    update = _rotate_back(update, *bases) * row_mask * column_mask
    new_x = x - _add_decay(update, x, rate, weight_decay, cautious_weight_decay)

    decay = beta2 if shampoo_beta is None else shampoo_beta
    left = left if sides == "right" else decay * left + (1 - decay) * (g @ g.T)
    right = right if sides == "left" else decay * right + (1 - decay) * (g.T @ g)
    is_refresh = ~is_first & (count % precondition_frequency == 0)
    new_left, left_order = _refresh_basis(left, bases[0])
    new_right, right_order = _refresh_basis(right, bases[1])
    m = where(is_refresh, _rotate(_rotate_back(m, *bases), new_left, new_right), m)
    v = where(is_refresh, _rotate(v, left_order, right_order), v)
    if new_left is not None:
        left_basis = where(is_first, eigh(-left)[1], where(is_refresh, new_left, left_basis))
    if new_right is not None:
        right_basis = where(is_first, eigh(-right)[1], where(is_refresh, new_right, right_basis))
    count = where(is_first, norm(g) != 0, count + 1)
    return new_x, m, v, left, right, left_basis, right_basis, row_mask, column_mask, count
