"""The term that rules with their own `weight_decay` share."""

from talweg.graph.node import Node as Value
from talweg.ops import where


def select_decayed_weights(x: Value, update: Value, is_cautious: bool) -> Value:
    """Return `x`, or with `is_cautious` zero where its sign is opposite to that of `update`."""
    return where(update * x >= 0, x, 0) if is_cautious else x


def validate_coupled_decay(is_cautious: bool, option_name: str) -> None:
    """Raise ValueError if `is_cautious`. `option_name` is the option that would decouple the decay."""
    if is_cautious:
        raise ValueError(f"cautious_weight_decay=True needs decoupled weight decay; pass {option_name}=True")
