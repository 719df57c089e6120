"""Coalescing sparse gradients, and reading and writing the entries that they list."""

import numpy as np
import torch
from torch import Tensor

from talweg.optim import torch_internals


def coalesce_sparse(sparse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """See `talweg.engine.array_adapter.ArrayAdapter.coalesce_sparse`."""
    sparse = sparse.to_sparse_coo()
    coalesced = _coalesce_rows(sparse) if _has_uncoalesced_cpu_rows(sparse) else sparse.coalesce()
    values = coalesced.values() if coalesced.sparse_dim() else coalesced.to_dense()
    return coalesced, coalesced.indices(), values.resolve_conj().resolve_neg().contiguous()


def _has_uncoalesced_cpu_rows(sparse: Tensor) -> bool:
    if not sparse.is_cpu or sparse.is_coalesced() or sparse.dtype != torch.float32:
        return False
    indices, values = torch_internals.get_sparse_entries(sparse)
    if len(indices) != 1 or not values.numel() or torch_internals.has_dispatch_mode():
        return False
    return sparse.shape[0] * values.shape[0] < 2**63  # the range of the sort key


def _coalesce_rows(sparse: Tensor) -> Tensor:
    """Coalesce an embedding's gradient, several times as fast as `Tensor.coalesce`."""
    indices, values = torch_internals.get_sparse_entries(sparse)
    count = len(values)
    # NumPy's sort is vectorized. With the entry's index in its key, it is also stable.
    keys = np.sort(indices.numpy()[0] * count + np.arange(count))
    rows = keys // count
    order = torch.from_numpy(keys - rows * count)
    starts = np.flatnonzero(np.concatenate([[True], rows[1:] != rows[:-1]]))
    matrix = values.reshape(count, -1).contiguous()
    sums = torch.nn.functional.embedding_bag(order, matrix, torch.from_numpy(starts), mode="sum")
    return torch.sparse_coo_tensor(
        torch.from_numpy(rows[starts][None]),
        sums.view(-1, *values.shape[1:]),
        sparse.shape,
        device="cpu",
        is_coalesced=True,
        check_invariants=False,
    )


def gather_entries(array: Tensor, indices: Tensor) -> Tensor:
    if len(indices) == 1:
        return array.index_select(0, indices[0]).contiguous()
    return array[tuple(indices)].clone(memory_format=torch.contiguous_format)


def scatter_entries(array: Tensor, indices: Tensor, entries: Tensor) -> None:
    if len(indices) == 1:
        array.index_copy_(0, indices[0], entries)
    else:
        array[tuple(indices)] = entries
