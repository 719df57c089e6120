"""Warning about running statistics that do not match a rule's evaluation weights.

BatchNorm measures its statistics in forward passes, which use the training weights. An EMA of the weights can
be paired with the same EMA of the statistics. A rule's `reports` function has no such counterpart: the
statistics at its result can only be measured with data, which the optimizer does not have.
"""

import warnings
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor, nn

from talweg.optim import torch_internals


class RunningStatisticsCheck:
    """Detects evaluations during which the statistics of `module` were not measured again."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._initial_versions = []
        with suppress(AttributeError):  # while a module that holds its optimizer is being unpickled
            self._initial_versions = self._get_counter_versions()
        self._versions_at_start: list[tuple[int, int | None]] | None = None

    def start_evaluation(self, weight_pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Record the statistics, given each evaluation weight with its training value."""
        versions = self._get_counter_versions()
        # Frozen statistics are not measured at any weights.
        is_stale = versions != self._initial_versions and not all(map(_is_locally_equal, weight_pairs))
        self._versions_at_start = versions if is_stale else None

    def finish_evaluation(self) -> None:
        """Warn if the statistics are still those of the training weights."""
        versions_at_start = self._versions_at_start
        self._versions_at_start = None
        if versions_at_start is not None and versions_at_start == self._get_counter_versions():
            warnings.warn(
                "the evaluation weights were used with BatchNorm statistics that were measured at the "
                "training weights; call torch.optim.swa_utils.update_bn(loader, model) after "
                "optimizer.eval() or inside eval_weights(), before evaluating or exporting the model",
                stacklevel=1,  # so that it is shown once
            )

    def _get_counter_versions(self) -> list[tuple[int, int | None]]:
        """Return values that change when a layer updates its statistics, without synchronizing a device."""
        layers = () if self._module is None else self._module.modules()
        counters = [torch_internals.get_own_buffers(layer)[0].get("num_batches_tracked") for layer in layers]
        return [
            (id(counter), torch_internals.get_version(counter)) for counter in counters if counter is not None
        ]


def _is_locally_equal(pair: tuple[Tensor, Tensor]) -> bool:
    first, second = (
        torch_internals.get_local_shard(tensor) if torch_internals.is_dtensor(tensor) else tensor
        for tensor in pair
    )
    return first.layout != torch.strided or torch.equal(first, second)
