"""Time AdamW when one tensor gets a gradient per step, as experts and task heads do.

    python -m benchmarks.replanning [TENSOR_COUNT ...]

A pass gives each tensor one gradient. The first pass also allocates the state.
"""

import argparse
import statistics
import time

import torch

from benchmarks.timing import format_speedup, print_header, print_row
from talweg import optim

REPETITIONS = 3


def time_passes(optimizer_class, tensor_count):
    """Return the microseconds per step of the first pass, and of the third."""
    parameters = [torch.zeros(32, 32, requires_grad=True) for _ in range(tensor_count)]
    optimizer = optimizer_class(parameters)
    gradient = torch.ones(32, 32)
    durations = []
    for _ in range(3):
        start = time.perf_counter()
        for parameter in parameters:
            parameter.grad = gradient
            optimizer.step()
            parameter.grad = None
        durations.append(1e6 * (time.perf_counter() - start) / tensor_count)
    return durations[0], durations[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tensor_counts", nargs="*", type=int, default=[150, 600, 2400])
    args = parser.parse_args()
    print_header("tensors", "first pass, per step", "later passes, per step")
    for tensor_count in args.tensor_counts:
        samples = [
            (*time_passes(optim.AdamW, tensor_count), *time_passes(torch.optim.AdamW, tensor_count))
            for _ in range(REPETITIONS)
        ]
        first, later, torch_first, torch_later = map(statistics.median, zip(*samples))
        print_row(tensor_count, format_speedup(first, torch_first), format_speedup(later, torch_later))


if __name__ == "__main__":
    main()
