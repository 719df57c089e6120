"""Reproduce the 27 cells of tables 1 and 2 in Zeiler 2012: the MNIST test error in % after 6 epochs.

python -m benchmarks.zeiler MNIST_DIRECTORY

zeiler.md, in this directory, has the method and the results.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from benchmarks.timing import print_header, print_row
from talweg import lab

LEARNING_RATES = ("1", "1e-1", "1e-2", "1e-3", "1e-4")
EPSILONS = ("1e-2", "1e-4", "1e-6", "1e-8")
TABLE_1 = {  # for each rule, the error at each of LEARNING_RATES
    "sgd": (2.26, 2.51, 7.02, 17.01, 58.10),
    "momentum": (89.68, 2.03, 2.68, 6.98, 16.98),
    "adagrad": (43.76, 2.82, 1.79, 5.21, 12.59),
}
TABLE_2 = {  # for each rho of Adadelta, the error at each of EPSILONS
    "0.9": (2.59, 2.05, 1.90, 2.29),
    "0.95": (2.58, 1.99, 1.83, 2.13),
    "0.99": (2.32, 2.28, 2.05, 2.00),
}
PAPER_ERRORS = {
    f"{rule}:lr={lr}": error for rule, errors in TABLE_1.items() for lr, error in zip(LEARNING_RATES, errors)
} | {
    f"adadelta:rho={rho},eps={eps}": error
    for rho, errors in TABLE_2.items()
    for eps, error in zip(EPSILONS, errors)
}
"""The paper's errors, by the optimizer specification that `lab.compare` takes."""
TOLERANCE = 0.4  # percentage points


def measure_error(problem, cell):
    """Return the test error in %, or None if the run diverged."""
    # The paper trains on all 60,000 images at a constant rate. With one rule, validation selects nothing.
    problem = dataclasses.replace(problem, validation=problem.test)
    comparison = lab.compare(problem, cell, epochs=6, batch_size=100, schedule="constant")
    if comparison.interrupted:
        raise KeyboardInterrupt
    accuracy = comparison.records()[0]["test_accuracy"]
    return None if accuracy is None else 100 * (1 - accuracy)


def format_cell(errors, cell):
    measured = "diverged" if errors[cell] is None else f"{errors[cell]:.2f}"
    return f"{measured} ({PAPER_ERRORS[cell]:.2f})"


def get_best_error(errors, rule):
    """Return the lowest error of `rule`. A diverged run counts as 100%."""
    cells = [cell for cell in PAPER_ERRORS if cell.startswith(rule)]
    return min(100 if errors[cell] is None else errors[cell] for cell in cells)


def report_errors(errors):
    """Print the tables, and return the largest difference between a rule's best error and the paper's."""
    print_header("lr", *TABLE_1)
    for lr in LEARNING_RATES:
        print_row(lr, *(format_cell(errors, f"{rule}:lr={lr}") for rule in TABLE_1))
    print_header("adadelta eps", *(f"rho = {rho}" for rho in TABLE_2))
    for eps in EPSILONS:
        print_row(eps, *(format_cell(errors, f"adadelta:rho={rho},eps={eps}") for rho in TABLE_2))
    print_header("best cell", "talweg", "paper", "difference")
    differences = []
    for rule in (*TABLE_1, "adadelta"):
        actual = get_best_error(errors, rule)
        expected = get_best_error(PAPER_ERRORS, rule)
        differences.append(abs(round(actual - expected, 2)))
        print_row(rule, f"{actual:.2f}", f"{expected:.2f}", f"{actual - expected:+.2f}")
    return max(differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", help="the directory of MNIST's four files")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="save results to FILE, and resume from it")
    parser.add_argument("--cells", type=int, metavar="N", help="stop after N new cells; use it with --keep")
    args = parser.parse_args()

    errors = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    problem = lab.mnist(args.directory, hidden=(500, 300))
    pending_cells = [cell for cell in PAPER_ERRORS if cell not in errors]
    for cell in pending_cells[: args.cells]:
        errors[cell] = measure_error(problem, cell)
        print(f"{len(errors)} of {len(PAPER_ERRORS)}: {cell}", file=sys.stderr)
        if args.keep:
            args.keep.write_text(json.dumps(errors, indent=2))
    if errors.keys() >= PAPER_ERRORS.keys() and report_errors(errors) > TOLERANCE:
        sys.exit(f"a rule's best error differs from the paper's by more than {TOLERANCE} percentage points")


if __name__ == "__main__":
    main()
