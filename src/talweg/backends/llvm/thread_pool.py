"""Worker threads, used when OpenMP is unavailable.

`submit_tasks` does not block. A worker that wakes late finds no unclaimed chunk, and returns.
"""

import os
import queue
import threading
from collections.abc import Callable

is_forked = False
"""Whether this process is a forked child. Its parent's threads are gone, and waiting for them would hang."""

_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_workers: list[threading.Thread] = []


def submit_tasks(count: int, task: Callable[[], None]) -> None:
    """Ask `count` workers to call `task`."""
    while len(_workers) < count:
        worker = threading.Thread(target=_run_worker, name="talweg", daemon=True)
        _workers.append(worker)
        worker.start()
    for _ in range(count):
        _tasks.put(task)


def _run_worker() -> None:
    while True:
        _tasks.get()()


def _mark_forked() -> None:
    global is_forked
    is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)
