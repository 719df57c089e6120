"""The user's loss function for `minimize`, together with the weights that are being optimized."""

import math
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from talweg.arrays.adapter import Array, NumpyAdapter
from talweg.arrays.data_sources import Batch
from talweg.arrays.memory_pool import MemoryPool
from talweg.arrays.scheduled_engine import ScheduledEngine
from talweg.arrays.tree import Tree
from talweg.arrays.validation import GradientConverter, as_float_array
from talweg.graph.rule import Rule

_MAX_BLAS_SIZE = 8192
"""For larger arrays BLAS starts its threads, which can take milliseconds on a busy machine."""


class Evaluation(NamedTuple):
    """The loss and gradient on the full dataset. A field that is unknown has its default."""

    loss: float = math.nan
    gradient: Any = None
    gradient_norm: float = math.nan

    @property
    def is_finite(self) -> bool:
        """Whether the loss and every element are finite. The norm itself may have overflowed."""
        return math.isfinite(self.loss) and not math.isnan(self.gradient_norm)


class Objective:
    """Evaluates `fun`, and optimizes a private copy of `x0`.

    A *point* is a copy of the weights with the nesting of `x0`, in which 0-d arrays are scalars. Only
    points are passed to `fun`, so its gradients cannot alias the weights.

    Attributes:
        has_eval_weights: Whether the evaluation weights differ from those at which gradients are computed.
        loss_sign: 1 if a lower loss is better, and -1 with `maximize=True`.
        call_count: The number of calls of `fun`.
        apply_gradients: A function that takes one step with the gradients from `evaluate_batch`.
    """

    def __init__(self, fun: Callable[..., Any], x0: Any, rule: Rule, hyperparameters: dict[str, Any]) -> None:
        self._fun = fun
        self._pool = MemoryPool()
        self._tree = Tree(x0, force_leaf=lambda value: _get_literal_shape(value) is not None)
        paths = self._tree.paths
        self._weights: list[Array] = []
        for leaf, path in zip(self._tree.flatten(x0, "x0"), paths):
            array = as_float_array(leaf, f"x0{path}")
            self._weights.append(array.astype(array.dtype.type))  # a dense copy in native byte order
        if not any(weight.size for weight in self._weights):
            raise ValueError("x0 contains no numbers")
        self._gradient_converter = GradientConverter(self._weights, paths)
        names = [f"weights{path}" for path in paths]
        self._scheduled_engine = ScheduledEngine(rule, self._weights, names, hyperparameters)
        self.apply_gradients = self._scheduled_engine.apply_gradients
        options = self._scheduled_engine.hyperparameters
        self.has_eval_weights = rule.eval_weights_function is not None or options["ema_decay"] is not None
        self.loss_sign = -1 if options["maximize"] else 1
        self.call_count = 0

    def copy_weights(self) -> Any:
        """Return the training weights, at which the next gradient is computed, as a point."""
        if self._tree.is_leaf:
            return self._copy_leaf(self._weights[0])
        return self._tree.unflatten(map(self._copy_leaf, self._weights))

    def copy_eval_weights(self) -> Any:
        """Return the evaluation weights as a point. Call it directly after a step."""
        scheduled_engine = self._scheduled_engine
        eval_weights = scheduled_engine.engine.refresh_eval_weights(scheduled_engine.states)
        return self._tree.unflatten(map(self._copy_eval_weight, self._weights, eval_weights))

    def copy_point(self, point: Any) -> Any:
        return self._tree.unflatten(map(self._copy_leaf, self._tree.flatten(point, "x")))

    def _copy_leaf(self, array: Array) -> Any:
        return self._pool.copy_array(array) if array.ndim else array[()]

    def _copy_eval_weight(self, weight: Array, eval_weight: Array | None) -> Any:
        """Copy `eval_weight` in the dtype of `weight`. None means that it equals `weight`."""
        if eval_weight is None:
            return self._copy_leaf(weight)
        if eval_weight.dtype == weight.dtype:
            return self._copy_leaf(eval_weight)
        # The engine returns float32 for a float16 weight, and pairs of reals for a complex one.
        converted = np.empty_like(weight)
        NumpyAdapter().write(converted, eval_weight)
        return self._copy_leaf(converted)

    def stack_points(self, points: list[Any]) -> Any:
        """Stack each leaf of `points` along a new first dimension."""
        leaf_lists = [self._tree.flatten(point, "x") for point in points]
        return self._tree.unflatten(map(np.stack, zip(*leaf_lists)))

    def evaluate_batch(self, point: Any, batch: Batch) -> tuple[float, list[Array | None]]:
        """Return the loss and the flattened gradients, which the next call of `fun` may overwrite."""
        self.call_count += 1
        try:
            result = self._fun(point, *batch)
        except OverflowError:  # `math.exp` and Python floats raise where NumPy returns infinity
            if self.call_count == 1:
                raise
            return math.inf, [None] * len(self._weights)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"fun must return the pair (loss, gradient), got {type(result).__name__}")
        loss, gradient = result
        loss = float(loss) if isinstance(loss, (float, np.floating)) else _convert_loss(loss)
        return loss, self._gradient_converter.convert_gradients(self._tree.flatten(gradient, "gradient"))

    def evaluate_full_dataset(
        self, point: Any, weighted_batches: Iterable[tuple[float, Batch]]
    ) -> Evaluation:
        """Return the mean loss and gradient at `point`, accumulated in double precision."""
        mean_loss = 0.0
        mean_gradients = [
            np.zeros_like(weight, np.promote_types(weight.dtype, float)) for weight in self._weights
        ]
        for fraction, batch in weighted_batches:
            loss, gradients = self.evaluate_batch(self.copy_point(point), batch)
            mean_loss += fraction * loss
            for total, gradient, path in zip(mean_gradients, gradients, self._tree.paths):
                if gradient is not None:
                    _accumulate_gradient(total, fraction, gradient, f"x{path}")
        arrays = mean_gradients + self._tree.flatten(point, "x")
        is_finite = all(np.isfinite(array).all() for array in arrays)
        norm = math.sqrt(compute_squared_norm(mean_gradients)) if is_finite else math.nan
        return Evaluation(mean_loss, self._tree.unflatten(map(self._copy_leaf, mean_gradients)), norm)


def compute_squared_norm(arrays: Iterable[Array | None]) -> float:
    """Return the sum of squares: NaN if an element is not finite, and infinity if only the sum overflows."""
    total = 0.0
    for array in arrays:
        if array is None:
            continue
        if array.size <= _MAX_BLAS_SIZE:
            squared_norm = float(np.vdot(array, array).real)
        else:
            flat = array.ravel("K")
            squared_norm = float(np.einsum("i,i", flat.conj(), flat).real)
        if not math.isfinite(squared_norm):
            squared_norm = math.inf if np.isfinite(array).all() else math.nan
        total += squared_norm
    return total


def _accumulate_gradient(total: Array, fraction: float, gradient: Array, name: str) -> None:
    if gradient.shape != total.shape:
        raise ValueError(f"{name} has shape {total.shape}, but its gradient has shape {gradient.shape}")
    with np.errstate(all="ignore"):
        total += np.float64(fraction) * gradient


def _get_literal_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a number or of rectangular lists of numbers, and None for anything else.

    For example, [[1, 2], [3, 4]] is one array, and [[1, 2], 3] is a container of two.
    """
    if type(value) not in (list, tuple):
        return () if isinstance(value, Number) else None
    item_shapes = {_get_literal_shape(item) for item in value}
    if len(item_shapes) > 1:
        return None
    item_shape = item_shapes.pop() if item_shapes else ()
    return None if item_shape is None else (len(value), *item_shape)


def _convert_loss(loss: Any) -> float:
    array = as_float_array(loss, "the loss")
    if array.size != 1 or array.dtype.kind == "c":
        raise ValueError(
            f"the loss must be one real number, got {array.dtype} of shape {array.shape}; "
            "fun must return (loss, gradient), with the loss averaged over the batch"
        )
    return float(array.item())
