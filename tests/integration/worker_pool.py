"""Gloo process groups of two and three ranks on the loopback interface, shared by all tests."""

import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 120
GLOO_INTERFACE_VARIABLE = ("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


class WorkerPool:
    """One worker process per rank. A worker replies to each call with None or with a traceback."""

    def __init__(self, world_size):
        self._world_size = world_size
        self._connections = []
        self._processes = []
        self._store_directory = None

    def run(self, function, *args, **kwargs):
        """Call `function` on every rank, and fail the test with the first traceback that a rank sends.

        `function` must be a module-level function that is decorated with `run_on_two_ranks`.
        """
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send((function.__module__, function.__name__, args, kwargs))
        try:
            self._wait_for_replies()
        except BaseException:
            self.stop()  # The other rank may be blocked in a collective.
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._store_directory is not None:
            self._store_directory.cleanup()
        self._connections.clear()
        self._processes.clear()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._store_directory = tempfile.TemporaryDirectory()
        for rank in range(self._world_size):
            parent_connection, worker_connection = context.Pipe()
            arguments = (rank, self._world_size, self._store_directory.name, worker_connection)
            process = context.Process(target=_run_worker, args=arguments, daemon=True)
            process.start()
            self._connections.append(parent_connection)
            self._processes.append(process)

    def _wait_for_replies(self):
        pending_connections = list(self._connections)
        while pending_connections:
            ready_connections = multiprocessing.connection.wait(pending_connections, TIMEOUT_SECONDS)
            assert ready_connections, f"no rank replied within {TIMEOUT_SECONDS} seconds"
            connection = ready_connections[0]
            error_traceback = connection.recv()
            if error_traceback is not None:
                pytest.fail(error_traceback, pytrace=False)
            pending_connections.remove(connection)


WORKER_POOL = WorkerPool(2)
THREE_RANK_POOL = WorkerPool(3)


def run_on_two_ranks(function):
    """Decorate a module-level function so that a call runs it on both ranks. Arguments are pickled."""

    @functools.wraps(function)
    def dispatch_to_workers(*args, **kwargs):
        WORKER_POOL.run(function, *args, **kwargs)

    return dispatch_to_workers


def run_on_three_ranks(function):
    """Like `run_on_two_ranks`, for three."""

    @functools.wraps(function)
    def dispatch_to_workers(*args, **kwargs):
        THREE_RANK_POOL.run(function, *args, **kwargs)

    return dispatch_to_workers


def run_on_world_size_ranks(function):
    """Like `run_on_two_ranks`, for as many ranks as the function's argument `world_size` says."""

    @functools.wraps(function)
    def dispatch_to_workers(*args, **kwargs):
        pool = {2: WORKER_POOL, 3: THREE_RANK_POOL}[kwargs["world_size"]]
        pool.run(function, *args, **kwargs)

    return dispatch_to_workers


def _run_worker(rank, world_size, store_directory, connection):
    os.environ.update([GLOO_INTERFACE_VARIABLE])
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store_directory}/store",
        timeout=timedelta(seconds=TIMEOUT_SECONDS),
        world_size=world_size,
        rank=rank,
    )
    while True:
        try:
            module_name, function_name, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            decorated_function = getattr(importlib.import_module(module_name), function_name)
            decorated_function.__wrapped__(*args, **kwargs)
            connection.send(None)
        except BaseException:
            connection.send(f"on rank {rank}:\n{traceback.format_exc()}")
