"""Time an epoch of Adadelta on the MNIST network, and the start-up of the command line.

python -m benchmarks.lab [MNIST_DIRECTORY]

Without a directory the images are random, which makes every gradient dense.
"""

import argparse
import collections
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time

import torch

from benchmarks.timing import print_header, print_row, time_interleaved
from talweg import lab, optim
from talweg.lab.comparison.images import make_mlp

BATCH_SIZE = 100
BATCHES_PER_YIELD = 50
ADADELTA_OPTIONS = {"rho": 0.95, "eps": 1e-6}


def iter_epoch(problem, optimizer_class, **options):
    """Train a new model for one epoch, and yield True after every `BATCHES_PER_YIELD` batches."""
    torch.manual_seed(0)
    model = problem.model()
    images, labels = problem.train
    optimizer = optimizer_class(model.parameters(), **ADADELTA_OPTIONS, **options)
    for chunk in torch.randperm(len(labels)).split(BATCHES_PER_YIELD * BATCH_SIZE):
        for indices in chunk.split(BATCH_SIZE):
            optimizer.zero_grad()
            problem.loss(model(images.index_select(0, indices)), labels[indices]).backward()
            optimizer.step()
        yield True


def report_epoch_times(problem, rounds):
    """Interleave the training loops within each epoch, so that background load affects them equally."""
    for optimizer_class in (optim.Adadelta, torch.optim.Adadelta):
        next(iter_epoch(problem, optimizer_class))  # warm-up: imports and compilation
    epoch_times = collections.defaultdict(lambda: [0.0] * rounds)
    for round_index in range(rounds):
        loops = {
            "torch.optim, for-loop": iter_epoch(problem, torch.optim.Adadelta, foreach=False),
            "torch.optim, foreach": iter_epoch(problem, torch.optim.Adadelta, foreach=True),
            "talweg.optim": iter_epoch(problem, optim.Adadelta),
        }
        for name, loop in itertools.cycle(loops.items()):
            start = time.perf_counter()
            if not next(loop, False):
                break
            epoch_times[name][round_index] += time.perf_counter() - start
    medians = {name: statistics.median(times) for name, times in epoch_times.items()}
    best_torch_time = min(seconds for name, seconds in medians.items() if name.startswith("torch"))
    print_header("an epoch of Adadelta", "seconds", "against torch's fastest")
    for name, seconds in medians.items():
        print_row(name, f"{seconds:.2f}", f"{best_torch_time / seconds:.2f}×")


def run_command(arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "talweg", *arguments.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)


def report_command_times():
    commands = ("--help", "compare --help", "paths --help", "explain --help", "explain adam")
    calls = {arguments: functools.partial(run_command, arguments) for arguments in commands}
    print_header("command", "seconds")
    for arguments, microseconds in time_interleaved(calls, seconds=0, rounds=3).items():
        print_row(f"talweg {arguments}", f"{microseconds / 1e6:.2f}")


def make_random_problem():
    data = torch.rand(60_000, 784), torch.randint(10, (60_000,))
    return lab.Problem(lambda: make_mlp((784, 500, 300, 10)), data, torch.nn.functional.cross_entropy)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", nargs="?", help="the directory of MNIST's four files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("epoch", "help"))
    args = parser.parse_args()
    if args.only != "help":
        problem = lab.mnist(args.directory) if args.directory else make_random_problem()
        report_epoch_times(problem, args.rounds)
    if args.only != "epoch":
        report_command_times()


if __name__ == "__main__":
    main()
