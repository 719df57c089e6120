"""Time `exp`, `log` and `pow` in a rule against NumPy, on one thread: python -m benchmarks.transcendentals"""

from functools import partial

import numpy as np

import talweg
from benchmarks.timing import print_header, print_row, time_interleaved
from talweg import ops

ELEMENT_COUNT = 100_000  # too few for a second thread
DTYPES = ("float32", "float64")


@talweg.rule
def compute_exp(x, g):
    return ops.exp(g)


@talweg.rule
def compute_log(x, g):
    return ops.log(g)


@talweg.rule
def compute_pow(x, g):
    return g**g


CASES = {"exp": (compute_exp, np.exp), "log": (compute_log, np.log), "pow": (compute_pow, np.power)}


def measure_function(rule, numpy_function, dtype):
    values = np.random.default_rng(0).uniform(0.01, 5, ELEMENT_COUNT).astype(dtype)
    result = np.zeros_like(values)
    calls = {
        "talweg": partial(talweg.ArrayOptimizer(result, rule).step, values),
        "numpy": partial(numpy_function, *[values] * numpy_function.nin, out=result),
    }
    times = time_interleaved(calls, seconds=0.05)
    return [f"{1e3 * microseconds / ELEMENT_COUNT:.2f}" for microseconds in times.values()]


def main():
    print_header("ns per element", *(f"{name}, {dtype}" for dtype in DTYPES for name in ("talweg", "NumPy")))
    for name, case in CASES.items():
        print_row(name, *(cell for dtype in DTYPES for cell in measure_function(*case, dtype)))


if __name__ == "__main__":
    main()
