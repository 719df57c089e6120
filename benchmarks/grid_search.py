"""Hyperparameter search for `benchmarks.time_to_loss`, with worker processes and a resumable cache."""

import bisect
import json
import multiprocessing
import statistics
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

STEP_GRID_SIZE = 40
"""Step counts are searched in multiples of the baseline's step count divided by this."""


class TrialRunner:
    """Runs `trial_function(name, settings, seed)` in single-threaded processes, and caches it in a JSON file.

    Results are shared only between runners with an equal `cache_scope`.
    """

    def __init__(self, trial_function, worker_count, cache_path, cache_scope):
        self._trial_function = trial_function
        self._cache_path = cache_path
        self._cache_scope = cache_scope
        self._cache = json.loads(cache_path.read_text()) if cache_path.exists() else {}
        self._cache_lock = threading.Lock()
        self._used_keys = {}
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
        self._workers = ProcessPoolExecutor(worker_count, context, initializer=use_single_thread)
        self._threads = ThreadPoolExecutor()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._workers.shutdown(cancel_futures=True)
        self._threads.shutdown()

    def map_concurrently(self, function, settings_by_name):
        """Return `function(name, settings)` by name. The calls overlap, which keeps all workers busy."""
        return dict(
            zip(settings_by_name, self._threads.map(function, settings_by_name, settings_by_name.values()))
        )

    def get_losses(self, name, candidates, seeds):
        """Return the mean loss over `seeds` of each settings dict in `candidates`."""
        keys_by_future = {}
        key_lists = []
        for settings in candidates:
            keys = [json.dumps([self._cache_scope, name, settings, seed], sort_keys=True) for seed in seeds]
            key_lists.append(keys)
            self._used_keys.setdefault(name, set()).update(keys)
            for key, seed in zip(keys, seeds):
                if key not in self._cache:
                    keys_by_future[self._workers.submit(self._trial_function, name, settings, seed)] = key
        for future, key in keys_by_future.items():
            self._save_result(key, future.result())
        return [statistics.fmean(self._cache[key]["loss"] for key in keys) for keys in key_lists]

    def count_trials(self, name):
        """Return the number of distinct trials of `name` that were used, including cached ones."""
        return len(self._used_keys[name])

    def _save_result(self, key, result):
        with self._cache_lock:
            self._cache[key] = result
            print(key, result, file=sys.stderr, flush=True)
            # The file is replaced atomically, so that it is valid even if the process is killed.
            self._cache_path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = self._cache_path.with_suffix(".tmp")
            temporary_path.write_text(json.dumps(self._cache, indent=1))
            temporary_path.replace(self._cache_path)


def use_single_thread():
    torch.set_num_threads(1)


def search_settings(get_losses, settings, grids):
    """Return settings that no move to an adjacent grid value improves.

    Args:
        get_losses: Returns the loss of each settings dict in a list.
        settings: The starting point. Only its keys that are in `grids` vary.
        grids: The ascending values of each hyperparameter.
    """
    while True:
        moves = [
            {name: value}
            for name in grids
            if name in settings
            for value in get_neighbors(grids[name], settings[name])
        ]
        loss, *move_losses = get_losses([settings, *(settings | move for move in moves)])
        ranked_moves = sorted(zip(move_losses, moves), key=lambda pair: pair[0])
        improving_moves = [move for move_loss, move in ranked_moves if move_loss < loss]
        if not improving_moves:
            return settings
        # Making all improving moves at once often saves several rounds. Better moves take precedence.
        combined = settings | {
            name: value for move in reversed(improving_moves) for name, value in move.items()
        }
        best_single = settings | improving_moves[0]
        single_loss, combined_loss = get_losses([best_single, combined])
        settings = combined if combined_loss < single_loss else best_single


def get_neighbors(grid, value):
    """Return the nearest grid values below and above `value`, where they exist."""
    return [item for item in grid if item < value][-1:] + [item for item in grid if item > value][:1]


def find_edge_names(settings, grids):
    """Return the hyperparameters whose value is at either end of its grid."""
    return [
        name for name in grids if name in settings and len(get_neighbors(grids[name], settings[name])) < 2
    ]


def search_min_steps(get_loss, target_loss, max_steps, settings):
    """Return `settings` with the fewest "steps" that reach `target_loss`, or with `max_steps` if none do."""
    grid = sorted(
        {max(1, round(max_steps * index / STEP_GRID_SIZE)) for index in range(1, STEP_GRID_SIZE + 1)}
    )
    index = bisect.bisect_left(
        grid, True, key=lambda steps: get_loss(settings | {"steps": steps}) <= target_loss
    )
    return settings | {"steps": grid[min(index, len(grid) - 1)]}
