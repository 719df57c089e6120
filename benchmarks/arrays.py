"""Time the NumPy front end.

    python -m benchmarks.arrays [steps] [small] [minimize] [start] [--models MODEL ...]

`steps` compares with scikit-learn's Adam, and with optax's if it is installed.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

import talweg
from benchmarks.models import DEFAULT_MODELS, MODELS
from benchmarks.timing import format_speedup, print_header, print_row, time_interleaved
from talweg import schedules


def make_arrays(model, scale, dtype):
    generator = np.random.default_rng(0)
    return [scale * (generator.random(shape, dtype) - 0.5) for shape in MODELS[model]]


def make_talweg_step(weights, gradients, **options):
    return partial(talweg.ArrayOptimizer(weights, "adam", **options).step, gradients)


def make_sklearn_step(weights, gradients):
    from sklearn.neural_network._stochastic_optimizers import AdamOptimizer

    return partial(AdamOptimizer(weights).update_params, weights, gradients)


def make_optax_step(weights, gradients):
    """Return a JIT-compiled step on JAX arrays, with donated buffers."""
    import jax
    import optax

    jax.config.update("jax_enable_x64", weights[0].dtype == np.float64)
    weights, gradients = jax.tree.map(jax.numpy.array, (weights, gradients))
    adam = optax.adam(1e-3)
    state = adam.init(weights)

    @partial(jax.jit, donate_argnums=(0, 1))
    def apply_update(weights, state, gradients):
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    def run_step():
        nonlocal weights, state
        weights, state = apply_update(weights, state, gradients)
        weights[-1].block_until_ready()

    return run_step


def report_steps(args):
    baselines = {"scikit-learn": make_sklearn_step}
    if importlib.util.find_spec("optax"):
        baselines["optax"] = make_optax_step
    print_header(f"Adam, {args.dtype}", *baselines)
    for model in args.models:
        gradients = make_arrays(model, 0.02, args.dtype)
        calls = {
            name: make_step(make_arrays(model, 0.2, args.dtype), gradients)
            for name, make_step in {"talweg": make_talweg_step, **baselines}.items()
        }
        times = time_interleaved(calls)
        print_row(model, *(format_speedup(times["talweg"], times[name]) for name in baselines))


def report_small_steps(args):
    gradient = np.linspace(-1, 1, 100)
    calls = {
        "defaults": make_talweg_step(np.ones(100), gradient),
        "scheduled lr": make_talweg_step(np.ones(100), gradient, lr=schedules.inverse_time(1e-3)),
        "clipped": make_talweg_step(np.ones(100), gradient, max_grad_norm=1),
        "scikit-learn": make_sklearn_step([np.ones(100)], [gradient]),
    }
    print_header("Adam on 100 elements", "µs per step")
    for name, microseconds in time_interleaved(calls, seconds=0.5).items():
        print_row(name, f"{microseconds:.1f}")


def report_minimize_overhead(args, step_count=3000):
    """Time `minimize` on a constant objective, so that all the time is overhead, including batching."""
    gradient = np.linspace(-1, 1, 100)
    inputs = np.ones((10_000, 100))
    targets = np.ones(10_000)
    # Each run ends with one pass over the full dataset. Runs of many epochs amortize it.
    cases = {
        "batch": {},
        "batches of 32": {"data": (inputs, targets), "batch_size": 32},
        "batches of 1": {"data": (inputs[:300], targets[:300]), "batch_size": 1},
        "stream": {"data": repeat((inputs[:32], targets[:32]))},
        "callback and path": {"callback": id, "keep_path": True},
    }
    rules = {
        "adam": {"rule": "adam"},
        "nag": {"rule": "nag"},
        "adam, scheduled lr": {"rule": "adam", "lr": schedules.inverse_time(1e-3)},
    }
    minimize = partial(talweg.minimize, lambda x, *batch: (1.0, gradient), np.ones(100), max_steps=step_count)
    print_header("minimize's overhead on 100 elements, µs per step", *rules)
    for label, options in cases.items():
        calls = {name: partial(minimize, **options, **rule_options) for name, rule_options in rules.items()}
        times = time_interleaved(calls)
        print_row(label, *(f"{microseconds / step_count:.1f}" for microseconds in times.values()))


STARTUP_SCRIPT = """
import time
start = time.perf_counter()
import numpy
after_numpy = time.perf_counter()
import talweg
after_talweg = time.perf_counter()
talweg.ArrayOptimizer(numpy.ones(100), "adam").step(numpy.ones(100))
end = time.perf_counter()
print(after_numpy - start, after_talweg - after_numpy, end - after_talweg, end - start)
"""


def report_startup(args):
    source_directory = Path(talweg.__file__).parents[1]
    command = [sys.executable, "-c", STARTUP_SCRIPT]
    runs = [subprocess.check_output(command, cwd=source_directory).split() for _ in range(9)]
    print_header("seconds in a new process", "import numpy", "import talweg", "first step", "total")
    print_row("median of 9", *(f"{statistics.median(map(float, column)):.3f}" for column in zip(*runs)))


REPORTS = {
    "steps": report_steps,
    "small": report_small_steps,
    "minimize": report_minimize_overhead,
    "start": report_startup,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reports", nargs="*", default=list(REPORTS))
    parser.add_argument("--models", nargs="+", default=list(DEFAULT_MODELS), choices=MODELS)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    args = parser.parse_args()
    for name in args.reports:
        REPORTS[name](args)


if __name__ == "__main__":
    main()
