"""The common options as functions on graphs: clipping, skipping, weight decay, the EMA and norms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from talweg import ops
from talweg.graph.context import GRADIENT_NORM_INDEX
from talweg.graph.node import Node, make_sum
from talweg.graph.op import Op
from talweg.graph.shape import ELEMENT

type Update = Callable[[Node, Node], tuple[Node, dict[str, Node]]]
"""A function from a weight and its gradient to the next weight and state."""

NORM_NAMES = ("gradient", "update", "weight")
"""The outputs of `track_norms`. Each is a squared norm."""


def sum_squared_gradients(g: Node) -> Node:
    return make_sum(Op.GLOBAL_SUM, g**2, GRADIENT_NORM_INDEX)


def has_finite_norm(g: Node) -> Node:
    """Return the predicate of `skip_nonfinite`."""
    return sum_squared_gradients(g) < math.inf


def clip_by_global_norm(g: Node, max_norm: Node) -> Node:
    """Scale the gradient as `torch.nn.utils.clip_grad_norm_` does."""
    factor = ops.minimum(max_norm / (ops.sqrt(sum_squared_gradients(g)) + 1e-6), 1)
    return g * ops.where(max_norm < math.inf, factor, 1)


def apply_update(
    update: Update, x: Node, g: Node, options: Mapping[str, Any], lr: Node | None
) -> tuple[Node, dict[str, Node]]:
    """Apply `update` with the clipping, `maximize` and weight decay that `options` switch on."""
    if options.get("max_grad_norm"):
        g = clip_by_global_norm(g, options["max_grad_norm"])
    if options.get("maximize"):
        g = -g
    weight_decay = options.get("weight_decay")
    if not weight_decay:
        return update(x, g)
    if lr is None or not options.get("decoupled_weight_decay"):
        return update(x, g + weight_decay * x)
    if not options.get("cautious_weight_decay"):
        return update(x * (1 - lr * weight_decay), g)
    new_x, new_state = update(x, g)
    return new_x - ops.where(get_displacement(x, new_x) * x >= 0, lr * weight_decay * x, 0), new_state


def get_displacement(x: Node, new_x: Node) -> Node:
    """Return `x - new_x`, without cancellation if `new_x` was written as `x - displacement`."""
    is_subtraction = new_x.op is Op.SUB and new_x.args[0] is x and new_x.args[1].symbolic_shape == ELEMENT
    return new_x.args[1] if is_subtraction else x - new_x


def get_ema_decay(decay: Node, update_count: Node) -> Node:
    """Return the decay of the EMA's update number `update_count`, with the warm-up of timm's ModelEmaV3."""
    return ops.minimum(decay, 1 - update_count ** (-2 / 3))


def read_ema(ema: Node, fallback: Node) -> Node:
    """Return `ema`, or `fallback` where it is NaN, which marks an EMA that no step has started."""
    return ops.where(ema == ema, ema, fallback)


def update_ema(ema: Node, x: Node, decay: Node) -> Node:
    # Not decay·ema + (1 − decay)·x: rounding decay = 0.9999 to float32 would bias the whole average.
    return ema + (1 - decay) * (x - ema)


def compute_squared_norms(x: Node, g: Node, new_x: Node) -> dict[str, Node]:
    """Return the outputs of `track_norms`, by name."""
    values = (g, get_displacement(x, new_x), new_x if new_x.symbolic_shape == ELEMENT else new_x + 0 * x)
    return {name: ops.sum(value**2) for name, value in zip(NORM_NAMES, values)}
