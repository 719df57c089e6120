"""Collective operations on DTensors and process groups."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from talweg.engine.array_adapter import PartialSum, ShardedStack, add_partial_sums
from talweg.engine.layout import Sharding
from talweg.optim import guards, torch_internals

type GroupSequence = tuple[dist.ProcessGroup, ...]


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def check_norm_group(norm_group: Any) -> None:
    is_process_group = dist.is_available() and isinstance(norm_group, dist.ProcessGroup)
    if norm_group not in (None, "local") and not is_process_group:
        raise ValueError(f'norm_group must be None, "local" or a process group, got {norm_group!r}')


def shard_like(dtensor: Any, source: Any) -> Any:
    """Return `source`, a DTensor or a tensor that every rank has, with the placements of `dtensor`."""
    from torch.distributed.tensor import distribute_tensor

    if torch_internals.is_dtensor(source):
        return source.redistribute(dtensor.device_mesh, dtensor.placements)
    return distribute_tensor(source, dtensor.device_mesh, dtensor.placements, src_data_rank=None)


def wrap_shard(local: Tensor, shape: tuple[int, ...], sharding: Sharding, kept_dims: Sequence[int]) -> Tensor:
    """Return a DTensor that is sharded as `sharding` says along `kept_dims`, and otherwise replicated."""
    dtensor: Tensor = _create_dtensor(local, shape, sharding.mesh, _derive_placements(sharding, kept_dims, 0))
    return dtensor


def _derive_placements(sharding: Sharding, kept_dims: Sequence[int], dim_offset: int) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [
        torch_internals.shift_shard_dim(placement, dim_offset)
        if getattr(placement, "dim", None) in kept_dims
        else Replicate()
        for placement in sharding.placements
    ]


def _create_dtensor(local: Tensor, shape: tuple[int, ...], mesh: Any, placements: Sequence[Any]) -> Any:
    from torch.distributed.tensor import DTensor

    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


class TorchCommunicator:
    """See `talweg.engine.array_adapter.Communicator`.

    In a global sum, a DTensor is summed over the mesh dimensions that shard it. Whatever does not span the
    whole job, such as a plain tensor or one pipeline stage's mesh, is then summed over `norm_group`. The
    calls depend on the weights alone, so ranks agree on them whichever gradients they have.

    Args:
        weights: The weights that global sums range over, or None if there are no global sums.
    """

    def __init__(self, weights: Sequence[Any] | None, norm_group: Any) -> None:
        self._norm_group = norm_group
        self._group_sequences: dict[Sharding | None, GroupSequence] = {}
        self._devices: dict[dist.ProcessGroup, str] = {}
        if weights is not None:
            shardings = [
                guards.get_sharding(weight) if torch_internals.is_dtensor(weight) else None
                for weight in weights
            ]
            for sharding in dict.fromkeys(shardings or [None]):
                self._group_sequences[sharding] = self._find_process_groups(sharding)

    def _find_process_groups(self, sharding: Any) -> GroupSequence:
        """Return the process groups to sum over, one after the other."""
        groups, rank_count = [], 1
        if sharding is not None:
            placements = enumerate(sharding.placements)
            groups = [
                sharding.mesh.get_group(dim) for dim, placement in placements if not placement.is_replicate()
            ]
            rank_count = sharding.mesh.size()
        if rank_count < get_world_size() and self._norm_group != "local":
            if self._norm_group is None:
                raise ValueError(
                    f"max_grad_norm, skip_nonfinite and rules with global sums need norm_group in a job of "
                    f"{get_world_size()} processes, since another rank may hold a replica or another part "
                    'of the model. Pass norm_group="local" if it is a replica (DDP), or else the process '
                    "group whose ranks each hold a part (ZeRO, pipeline stages)"
                )
            groups.append(self._norm_group)
        return tuple(group for group in groups if group.size() > 1)

    def reduce_global_sums(
        self, partials: Sequence[PartialSum], indices: Sequence[int]
    ) -> Sequence[float | Tensor]:
        pending: dict[GroupSequence, list[Any]] = {(): [0.0] * len(indices)}

        def add_pending(groups: GroupSequence, terms: Sequence[Any]) -> None:
            pending[groups] = (
                [sum(pair) for pair in zip(pending[groups], terms)] if groups in pending else list(terms)
            )

        for sharding, groups in self._group_sequences.items():
            selected = [partial for partial in partials if partial[0] == sharding]
            add_pending(groups, [add_partial_sums(selected, index) for index in indices])
        # Reduce the longest sequence first, so that sums with the same remaining groups share one all_reduce.
        while groups := max(pending, key=len):
            device = self._get_device(groups[0])
            sums = torch.stack([_to_scalar_tensor(term, device) for term in pending.pop(groups)])
            dist.all_reduce(sums, group=groups[0])
            add_pending(groups[1:], sums.unbind())
        return [
            total.item() if torch.is_tensor(total) and total.is_cpu and not total.requires_grad else total
            for total in pending[()]
        ]

    def all_reduce(self, arrays: Sequence[Tensor], sharding: Any, mesh_dims: Sequence[int]) -> None:
        sums = torch.cat(list(arrays))
        for mesh_dim in mesh_dims:
            group = sharding.mesh.get_group(mesh_dim)
            sums = sums.to(self._get_device(group))
            dist.all_reduce(sums, group=group)
        for array, part in zip(arrays, sums.split([len(array) for array in arrays])):
            array.copy_(part)

    def gather_stack(self, shards: Tensor, stack: ShardedStack) -> Tensor:
        sharded, whole = _get_stack_placements(stack)
        return _redistribute(shards, stack, sharded, whole)

    def scatter_stack(self, tensors: Tensor, stack: ShardedStack) -> Tensor:
        sharded, whole = _get_stack_placements(stack)
        return _redistribute(tensors.contiguous(), stack, whole, sharded)

    def _get_device(self, group: dist.ProcessGroup) -> str:
        """Return where `group` adds numbers. A rank with no gradients must choose as the others do."""
        if group not in self._devices:
            backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            has_device_backend = accelerator and backends.get(accelerator.type, "gloo") != "gloo"
            self._devices[group] = accelerator.type if accelerator and has_device_backend else "cpu"
        return self._devices[group]


def _to_scalar_tensor(value: Any, device: str) -> Tensor:
    if torch.is_tensor(value):
        return value.to(device)
    return torch.full((), value, dtype=torch.float64, device=device)  # a copy from the host would synchronize


def _get_stack_placements(stack: ShardedStack) -> tuple[list[Any], list[Any]]:
    """Return the placements of the stack when its tensors are sharded, and when they are whole."""
    from torch.distributed.tensor import Replicate, Shard

    sharded = _derive_placements(stack.sharding, stack.kept_dims, dim_offset=1)
    whole = list(sharded)
    for mesh_dim in stack.mesh_dims:
        whole[mesh_dim] = Shard(0) if stack.has_owners else Replicate()
    return sharded, whole


def _redistribute(local: Tensor, stack: ShardedStack, source: list[Any], target: list[Any]) -> Tensor:
    dtensor = _create_dtensor(local, stack.shape, stack.sharding.mesh, source)
    result = torch_internals.get_local_shard(dtensor.redistribute(placements=target))
    return torch_internals.wait_for_collective(result)
