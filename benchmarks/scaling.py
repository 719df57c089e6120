"""Check that time grows at most linearly: python -m benchmarks.scaling [CASE ...]

Each cell is the time for ten times as many tensors, or tensors of ten times as many rows, over the time for
the base case of 200 tensors of 64 × 32. Linear growth gives 10. The base case is timed over ten optimizers in
turn, so that it too works on more memory than the cache holds.
"""

import argparse
import copy
from functools import partial

import torch

import talweg
from benchmarks.timing import print_header, print_row, time_interleaved
from talweg import optim

CASES = {
    "options": ("AdamW", "adamw", {"max_grad_norm": 1.0, "ema_decay": 0.9, "track_norms": True}),
    "8bit": ("AdamW", "adamw", {"state_dtype": "8bit"}),
    "Adafactor": ("Adafactor", "adafactor", {}),
    "LAMB": ("LAMB", "lamb", {}),
    "Prodigy": ("Prodigy", "prodigy", {}),
    "Muon": ("Muon", "muon", {}),
    "NorMuon": ("NorMuon", "normuon", {}),
    "SOAP": ("SOAP", "soap", {"precondition_frequency": 1}),
}
FACTOR = 10
BASE_COUNT, BASE_ROWS, COLUMNS = 200, 64, 32


def create_operations(class_name, rule_name, options, shapes):
    """Return the functions to time, by name."""
    parameters = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    create_optimizer = partial(getattr(optim, class_name), parameters, **options)
    optimizer = create_optimizer()
    optimizer.step()
    gradients = [parameter.grad.numpy() for parameter in parameters]
    array_optimizer = talweg.ArrayOptimizer([gradient.copy() for gradient in gradients], rule_name, **options)
    return {
        "first step": lambda: create_optimizer().step(),
        "step": optimizer.step,
        "load_state_dict": partial(create_optimizer().load_state_dict, copy.deepcopy(optimizer.state_dict())),
        "NumPy step": partial(array_optimizer.step, gradients),
    }


def measure_growth(label):
    """Return the ratios of each operation, by name."""
    create = partial(create_operations, *CASES[label])
    base_shapes = [(BASE_ROWS, COLUMNS)] * BASE_COUNT
    base_cases = [create(base_shapes) for _ in range(FACTOR)]
    large_cases = [create(base_shapes * FACTOR)]
    if label != "SOAP":  # its preconditioner has rows × rows elements
        large_cases.append(create([(FACTOR * BASE_ROWS, COLUMNS)] * BASE_COUNT))

    def measure_operation(name):
        calls = [lambda: [operations[name]() for operations in base_cases]]
        calls += [operations[name] for operations in large_cases]
        base_time, *large_times = time_interleaved(dict(enumerate(calls)), 0.1, rounds=3).values()
        return " / ".join(f"{FACTOR * large_time / base_time:.1f}" for large_time in large_times)

    return {name: measure_operation(name) for name in base_cases[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    for index, label in enumerate(parser.parse_args().cases or CASES):
        ratios = measure_growth(label)
        if index == 0:
            print_header("10× the tensors / 10× the rows", *ratios)
        print_row(label, *ratios.values())


if __name__ == "__main__":
    main()
