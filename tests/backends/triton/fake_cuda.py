"""CUDA graph capture and synchronization checks, on a real GPU or emulated under Triton's interpreter."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests import internals


class OperationRecorder(TorchDispatchMode):
    """Records the names of ATen operations, except views and profiler markers, which launch no kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "profiler" not in str(operation):
            self.names.append(str(operation))
        return operation(*args, **(kwargs or {}))


class RealCuda:
    @contextmanager
    def forbid_synchronization(self):
        """Raise if the host waits for the device inside the block."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def capture(self, function):
        """Record the device work of `function()` without running it. Return a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function()
        return graph.replay


class FakeCuda(TorchDispatchMode):
    """Implements the interface of `RealCuda` for CPU tensors, which report `is_cpu == False`.

    As with a CUDA graph, a replay repeats the captured ATen operations and Triton launches, and does not
    run the Python code that issued them.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self._captured_calls = None  # A list during a capture
        self._allows_synchronization = True
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
        internals.set_capture_predicate(monkeypatch, self._is_capturing)
        internals.intercept_triton_launches(monkeypatch, self._handle_launch)

    @contextmanager
    def forbid_synchronization(self):
        self._allows_synchronization = False
        try:
            yield
        finally:
            self._allows_synchronization = True

    def capture(self, function):
        captured_calls = []
        self._captured_calls = captured_calls
        try:
            with self.forbid_synchronization():
                function()
        finally:
            self._captured_calls = None

        def replay():
            for call in captured_calls:
                call()

        return replay

    def _is_capturing(self):
        return self._captured_calls is not None

    def _handle_launch(self, function_name, launch):
        if self._is_capturing():
            self._captured_calls.append(launch)
            return
        with _disable_current_modes():  # The interpreter's own tensor operations are not under test.
            launch()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:  # `Tensor.item()`
            assert self._allows_synchronization, "reading a tensor's value synchronizes with the device"

        def run_operation():
            return operation(*args, **(kwargs or {}))

        if not self._is_capturing() or operation.is_view:
            return run_operation()
        if operation._schema.is_mutable:
            self._captured_calls.append(run_operation)
            return args[0]
        # The output is allocated once, during the capture, and each replay overwrites it.
        output = run_operation()
        self._captured_calls.append(lambda: output.copy_(run_operation()))
        return output
