"""The sources of batches for `minimize`: the full dataset, shuffled mini-batches, or a stream."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from talweg.arrays.adapter import Array
from talweg.arrays.validation import validate_integer

type Batch = Sequence[Any]
"""The arguments that follow `x` in a call of the loss function."""

WINDOW_SIZE = 20
"""The number of latest batches in the running loss, and in the evaluation dataset of a stream."""


class DataSource(Protocol):
    steps_per_epoch: int

    def __iter__(self) -> Iterator[Batch]:
        """Yield the batch for each step."""

    def iter_weighted_batches(self) -> Iterator[tuple[float, Batch]]:
        """Yield the full dataset as `(fraction of the dataset, batch)` pairs, for evaluation."""


def create_data_source(data: Any, batch_size: int | None, seed: Any) -> DataSource:
    """Validate these arguments of `minimize`, and return the source that they describe."""
    if batch_size is not None:
        batch_size = validate_integer("batch_size", batch_size)
    if data is None:
        if batch_size is not None:
            raise ValueError("batch_size needs data to sample batches from, such as data=(X, y)")
        return FullBatchSource(())
    if hasattr(data, "shape"):
        data = (data,)
    if isinstance(data, tuple):
        row_count = _get_row_count(data)
        if batch_size is None or batch_size >= row_count:
            return FullBatchSource(data)
        return MiniBatchSource(data, row_count, batch_size, np.random.default_rng(seed))
    if isinstance(data, Sequence | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            "data must be a tuple of arrays, such as (X, y), or an iterator of batches, such as "
            f"iter(batches); got {type(data).__name__}"
        )
    if batch_size is not None:
        raise ValueError("data is an iterator, whose items are already batches; omit batch_size")
    return StreamSource(iter(data))


def _get_row_count(columns: tuple[Any, ...]) -> int:
    """Return the number of rows, which must be positive and equal for all `columns`."""
    lengths = [_get_column_length(column, f"data[{index}]") for index, column in enumerate(columns)]
    if len(set(lengths)) > 1:
        details = ", ".join(f"data[{index}] has {length:,}" for index, length in enumerate(lengths))
        raise ValueError(f"the items of data must have the same number of rows, but {details}")
    if not any(lengths):
        raise ValueError("data has no rows")
    return lengths[0]


def _get_column_length(column: Any, name: str) -> int:
    shape = getattr(column, "shape", None)  # sparse matrices have no len()
    if shape:
        return int(shape[0])
    is_indexable = hasattr(column, "__len__") and hasattr(column, "__getitem__")
    if shape is None and is_indexable and not isinstance(column, Mapping | str):
        return len(column)
    raise TypeError(
        f"{name} must have a row for each sample, got {type(column).__name__}; "
        "bind other arguments of fun with functools.partial"
    )


class FullBatchSource:
    """Every step uses the full dataset."""

    steps_per_epoch = 1

    def __init__(self, columns: Batch) -> None:
        self._columns = columns

    def __iter__(self) -> Iterator[Batch]:
        return repeat(self._columns)

    def iter_weighted_batches(self) -> Iterator[tuple[float, Batch]]:
        yield 1.0, self._columns


class MiniBatchSource:
    """Each epoch uses every row once, in a new random order."""

    # The quoted annotation avoids importing numpy.random at start-up.
    def __init__(self, columns: Batch, row_count: int, batch_size: int, rng: "np.random.Generator") -> None:
        self._indexers = [_create_row_indexer(column) for column in columns]
        self._row_count = row_count
        self._batch_size = batch_size
        self._rng = rng
        self.steps_per_epoch = math.ceil(row_count / batch_size)

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield from self._iter_epoch(self._rng.permutation(self._row_count))

    def iter_weighted_batches(self) -> Iterator[tuple[float, Batch]]:
        start_rows = range(0, self._row_count, self._batch_size)
        for start_row, batch in zip(start_rows, self._iter_epoch(np.arange(self._row_count))):
            batch_size = min(self._batch_size, self._row_count - start_row)
            yield batch_size / self._row_count, batch

    def _iter_epoch(self, row_order: Array) -> Iterator[Batch]:
        split_index = self._row_count - self._row_count % self._batch_size
        full_batches = row_order[:split_index].reshape(-1, self._batch_size)
        partial_batch = row_order[None, split_index:]
        for batch_indices in (full_batches, partial_batch):
            if batch_indices.size:
                batch_indices.sort()  # within each batch, for sequential file access; HDF5 requires it
                yield from zip(*(map(indexer, batch_indices) for indexer in self._indexers))


def _create_row_indexer(column: Any) -> Callable[[Array], Any]:
    """Return the fastest function from an array of row indices to those rows of `column`."""
    if type(column) in (np.ndarray, np.memmap):
        array = np.asarray(column)
        # For any other layout, `take` would copy the whole array first.
        if array.ndim > 1 and array.flags.c_contiguous and array.flags.aligned:
            return partial(array.take, axis=0)
        return array.__getitem__
    if hasattr(column, "iloc"):  # pandas: index by position, not by label
        column = column.iloc
    elif hasattr(column, "tocsr"):
        column = column.tocsr()
    elif not hasattr(column, "shape"):
        return lambda indices: [column[index] for index in indices.tolist()]
    return column.__getitem__  # type: ignore[no-any-return]


class StreamSource:
    """Each step uses the next item of an iterator. The latest batches are the dataset for evaluation."""

    steps_per_epoch = WINDOW_SIZE

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._window: deque[Batch] = deque(maxlen=WINDOW_SIZE)

    def __iter__(self) -> Iterator[Batch]:
        window = self._window
        for item in self._items:
            batch = item if isinstance(item, (tuple, list)) else (item,)
            # The iterator may reuse its buffers, so the window needs copies.
            window.append([_copy_batch_value(value) for value in batch])
            yield batch
        if not window:
            raise ValueError("data has no rows: the iterator yielded no batch, so it may be exhausted")

    def iter_weighted_batches(self) -> Iterator[tuple[float, Batch]]:
        batches = self._window or [next(iter(self))]
        return zip(repeat(1 / len(batches)), batches)

    def discard_last_batch(self) -> None:
        """Exclude the latest batch from evaluation."""
        self._window.pop()


def _copy_batch_value(value: Any) -> Any:
    """Return a deep copy of `value`, or `value` itself if it cannot be copied."""
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if type(value) in (list, tuple):
        return type(value)(map(_copy_batch_value, value))
    if type(value) is dict:
        return {key: _copy_batch_value(item) for key, item in value.items()}
    if hasattr(value, "clone") and hasattr(value, "shape"):
        return value.clone()  # for a slice of a torch tensor, `deepcopy` would copy the whole storage
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):  # such as an open file or a lock
        return value
