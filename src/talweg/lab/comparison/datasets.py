"""Split and batch a problem's data."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from talweg.lab.errors import InputError

type Batch = Sequence[Any] | Mapping[str, Any]
"""The model's positional inputs followed by the targets, or its keyword inputs and "labels"."""

_ACCEPTED_DATA = "a tuple (inputs, targets) or a dict of tensors or arrays, or a Dataset of tuples or dicts"


class Samples:
    """A subset of the samples in `data`. `split` names the data in error messages."""

    def __init__(self, data: Any, split: str, collate: Callable[[list[Any]], Batch] | None = None) -> None:
        if isinstance(data, DataLoader):
            raise InputError(f"{split} is a DataLoader, but the lab builds the batches; pass its .dataset")
        if type(data) is TensorDataset and collate is None:
            data = data.tensors
        is_indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if not is_indexable or isinstance(data, IterableDataset | str) or _is_array(data):
            raise InputError(f"{split} must be {_ACCEPTED_DATA}, got {type(data).__name__}")
        self._data = data
        self._split = split
        self._collate = collate or self._collate_samples
        self._columns = _get_columns(data, split)
        lengths = [len(data)] if self._columns is None else [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            raise InputError(f"{split} must have a target for each input, but its lengths are {lengths}")
        if not any(lengths):
            raise InputError(f"{split} has no samples")
        self._indices = torch.arange(lengths[0])

    def __len__(self) -> int:
        return len(self._indices)

    def split_randomly(self, count: int) -> tuple["Samples", "Samples"]:
        """Return `count` random samples and the remainder. Every call gives the same result."""
        indices = self._indices[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))]
        subset = copy.copy(self)
        subset._indices = indices[:count]
        remainder = copy.copy(self)
        remainder._indices = indices[count:]
        return subset, remainder

    def get_batch_sizes(self, batch_size: int) -> list[int]:
        """Return the sizes of one epoch's batches.

        A single remaining sample joins the previous batch, because batch normalization cannot train on it.
        """
        batch_count = max(1, len(self) // batch_size + (len(self) % batch_size > 1))
        return [batch_size] * (batch_count - 1) + [len(self) - batch_size * (batch_count - 1)]

    def iter_batches(
        self, batch_size: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        """Yield one epoch's batches on `device`, shuffled if `generator` is given."""
        indices = self._indices
        if generator is not None:
            indices = indices[torch.randperm(len(self), generator=generator)]
        for batch_indices in indices.split(self.get_batch_sizes(batch_size)):
            yield _move_to_device(self._gather_batch(batch_indices), device)

    def _gather_batch(self, indices: Tensor) -> Batch:
        batch: Any
        if self._columns is None:
            batch = self._collate([self._data[index] for index in indices.tolist()])
        else:
            batch = [column.index_select(0, indices.to(column.device)) for column in self._columns]
            if isinstance(self._data, Mapping):
                batch = dict(zip(self._data, batch))
        if isinstance(batch, Mapping):
            # Hugging Face datasets name the column "label", and its models name the argument "labels".
            has_singular_key = "label" in batch and "labels" not in batch
            return {"labels" if has_singular_key and key == "label" else key: batch[key] for key in batch}
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InputError(f"{self._split} must be {_ACCEPTED_DATA}, but a batch is not (inputs, targets)")
        return list(batch)

    def _collate_samples(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], Mapping):
            return default_collate(samples)
        # default_collate would transpose values that are lists, such as token ids.
        batch = {}
        for key in samples[0]:
            values = [sample[key] for sample in samples]
            is_plain = isinstance(values[0], list | float)
            batch[key] = (
                _to_tensor(values, f"{self._split}[{key!r}]") if is_plain else default_collate(values)
            )
        return batch


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _get_columns(data: Any, split: str) -> list[Tensor] | None:
    """Return the arrays of `data` as tensors, or None if it is a dataset of samples."""
    if isinstance(data, Mapping):
        return [_to_tensor(values, f"{split}[{key!r}]") for key, values in data.items()]
    if isinstance(data, tuple) or (isinstance(data, list) and data and all(map(_is_array, data))):
        return [_to_tensor(values, split) for values in data]
    return None


def _to_tensor(values: Any, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
        except ValueError:
            raise InputError(
                f"{name} has rows of unequal length; pad them, or pass a Dataset and collate="
            ) from None
        if array.dtype.kind not in "biuf":
            actual = f"an array of {array.dtype}" if array.ndim else type(values).__name__
            raise InputError(f"{name} must hold numbers in dense arrays, got {actual}")
        # PyTorch's layers and losses need its default float dtype, int64 and native byte order.
        dtype = torch.get_default_dtype() if array.dtype.kind == "f" else torch.int64
        array = np.ascontiguousarray(array, array.dtype.type)
        values = torch.tensor(array, dtype=None if array.dtype in (np.bool_, np.uint8) else dtype)
    return torch.atleast_1d(values.detach())  # type: ignore[no-any-return]


def _move_to_device(value: Any, device: torch.device) -> Any:
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _move_to_device(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_move_to_device(item, device) for item in value]
    return value
