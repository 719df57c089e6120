"""A bound kernel's own memory on a GPU, filled without synchronizing, on any stream or in a CUDA graph."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray

_NO_GUARD = nullcontext()


class DeviceBuffers:
    """Fixed tables, and a device copy of the arguments that the host rewrites in place on each step.

    Each upload starts from its own pinned buffer, which torch's allocator reuses only after the copy has
    finished. The host may therefore run any number of steps ahead of the GPU.
    """

    def __init__(self, device: str, host_arguments: NDArray[Any]) -> None:
        self.device = torch.device(device)
        self._is_gpu = self.device.type == "cuda"  # otherwise Triton's interpreter is running
        self._host_arguments = host_arguments
        self._uploaded_bytes = host_arguments.tobytes()
        self._tables: list[torch.Tensor] = []
        self._streams: set[torch.Stream] = set()
        self._captured_buffers: list[torch.Tensor] = []
        with self.guard_device():
            self.device_arguments = self.upload_table(host_arguments)

    def guard_device(self) -> AbstractContextManager[Any]:
        """Return a context in which this GPU is the current one, on which Triton launches."""
        if not self._is_gpu or torch.cuda.current_device() == self.device.index:
            return _NO_GUARD
        if self._is_capturing():  # the kernels would run once, now, and never in a replay
            raise RuntimeError(
                f"cannot capture a step on {self.device} in a graph on cuda:{torch.cuda.current_device()}; "
                "give each GPU its own optimizer and graph"
            )
        return torch.cuda.device(self.device.index)

    def upload_table(self, table: NDArray[Any]) -> torch.Tensor:
        """Return a copy of `table` on the device."""
        self._check_not_capturing()
        with torch.inference_mode(False):  # otherwise it could not be written outside that mode
            self._tables.append(self._stage_array(table).to(self.device, non_blocking=True))
        return self._tables[-1]

    def allocate_partials(self, count: int) -> torch.Tensor:
        with torch.inference_mode(False):
            self._tables.append(torch.zeros(count, dtype=torch.float64, device=self.device))
        return self._tables[-1]

    def rewrite_table(self, target: torch.Tensor, table: NDArray[Any]) -> None:
        self._check_not_capturing()
        target.copy_(self._stage_array(table), non_blocking=True)

    def upload_arguments(self) -> None:
        """Make the host's arguments visible to the kernels that are launched next."""
        argument_bytes = self._host_arguments.tobytes()
        is_capturing = self._is_capturing()
        # A replay rewrites the device's copy without Python, so after a capture its contents are unknown.
        if argument_bytes != self._uploaded_bytes or is_capturing or self._captured_buffers:
            staged = self._stage_array(self._host_arguments)
            self.device_arguments.copy_(staged, non_blocking=True)
            self._uploaded_bytes = argument_bytes
            if is_capturing:  # each replay copies from it again
                self._captured_buffers.append(staged)
        if self._is_gpu and not is_capturing:
            stream = torch.cuda.current_stream()
            if stream not in self._streams:
                self._streams.add(stream)
                for table in self._tables:  # so that it is not reused while this stream's kernels read it
                    table.record_stream(stream)

    def _check_not_capturing(self) -> None:
        if self._is_capturing():  # the table would be empty until a replay, and refilled by each one
            raise RuntimeError(
                "cannot set up a step while a CUDA graph is being captured; first take a step outside the "
                "capture, with gradients for the same parameters"
            )

    def _is_capturing(self) -> bool:
        return self._is_gpu and torch.cuda.is_current_stream_capturing()

    def _stage_array(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).pin_memory() if self._is_gpu else torch.from_numpy(array.copy())
