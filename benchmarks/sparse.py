"""Time steps with an embedding's sparse gradient against torch: python -m benchmarks.sparse

torch's momentum buffer is sparse and grows on every step, so SGD is timed after given numbers of steps.
"""

from functools import partial
from itertools import cycle

import torch

from benchmarks.timing import measure_speedup, print_header, print_row
from talweg import optim

TABLES = {
    "50,000 × 256, 4,096 lookups": (50_000, 256, 4096),
    "500,000 × 64, 4,096 lookups": (500_000, 64, 4096),
}
CASES = [
    ("Adagrad", {}, 2),
    ("SparseAdam", {}, 2),
    ("SGD", {}, 2),
    ("SGD", {"momentum": 0.9}, 2),
    ("SGD", {"momentum": 0.9}, 20),
]


def iter_gradients(row_count, width, lookup_count):
    """Yield uncoalesced gradients. Row frequencies follow Zipf's law, as those of words do."""
    generator = torch.Generator().manual_seed(0)
    row_order = torch.randperm(row_count, generator=generator)
    values = torch.randn(lookup_count, width, generator=generator)
    ranks = (row_count ** torch.rand(64, 1, lookup_count, generator=generator)).long() - 1
    for rows in cycle(row_order[ranks]):
        yield torch.sparse_coo_tensor(rows, values, (row_count, width), check_invariants=False)


def prepare_step(factory, table, step_count):
    parameter = torch.full(table[:2], 0.1, requires_grad=True)
    optimizer = factory([parameter])
    gradients = iter_gradients(*table)

    def assign_gradient():
        parameter.grad = next(gradients)

    for _ in range(step_count):
        assign_gradient()
        optimizer.step()
    return assign_gradient, optimizer.step


def measure_case(class_name, options, step_count, table):
    factories = [partial(getattr(module, class_name), **options) for module in (optim, torch.optim)]
    calls = [prepare_step(factory, table, step_count) for factory in factories]
    return measure_speedup(*calls, seconds=0 if options else 0.1, rounds=3)


def main():
    print_header("sparse gradients against torch", *TABLES)
    for class_name, options, step_count in CASES:
        label = (
            f"{class_name} with momentum, steps {step_count + 1} to {step_count + 6}"
            if options
            else class_name
        )
        print_row(label, *(measure_case(class_name, options, step_count, table) for table in TABLES.values()))


if __name__ == "__main__":
    main()
