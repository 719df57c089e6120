"""Time whole training iterations, and the fraction of them that the optimizer step takes.

    python -m benchmarks.training mnist DIRECTORY
    python -m benchmarks.training distilgpt2

An iteration is the forward pass, the backward pass, optional clipping, `step` and `zero_grad`.
The step's time includes clipping. torch defaults to its for-loop mode, and Hugging Face's Trainer to fused.
"""

import argparse
import copy
import statistics
import time
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.baselines import CLASSES, FUSED_CLASSES, make_talweg_optimizer, make_torch_optimizer
from benchmarks.timing import print_header, print_row, time_interleaved


def load_mnist(args):
    """Return a title, the model, and a function from a model and a batch index to the loss."""
    from talweg.lab.comparison.idx import load_mnist_directory
    from talweg.lab.comparison.images import make_mlp

    (images, labels), _ = load_mnist_directory(args.directory)
    images = torch.tensor(images).flatten(1) / 255
    labels = torch.tensor(labels).long()
    batches = list(zip(images.split(args.batch), labels.split(args.batch)))

    def compute_loss(model, batch_index):
        inputs, targets = batches[batch_index % len(batches)]
        return torch.nn.functional.cross_entropy(model(inputs), targets)

    return f"MNIST 784-500-300-10, batch {args.batch}", make_mlp([784, 500, 300, 10]), compute_loss


def load_distilgpt2(args):
    """Return a title, the model, and a function from a model and a batch index to the loss."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model_name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    tokens_per_batch = args.batch * args.context
    batch_count = len(tokens) // tokens_per_batch
    batches = tokens[: batch_count * tokens_per_batch].view(batch_count, args.batch, args.context)

    def compute_loss(model, batch_index):
        inputs = batches[batch_index % batch_count]
        return model(inputs, labels=inputs).loss

    title = f"distilgpt2, {args.batch} × {args.context} tokens"
    return title, AutoModelForCausalLM.from_pretrained(model_name), compute_loss


class TrainingLoop:
    """An optimizer with its own model. `max_grad_norm` is applied with torch's `clip_grad_norm_`."""

    def __init__(self, model, compute_loss, optimizer, max_grad_norm=None):
        self.model = model.train()
        self.compute_loss = compute_loss
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.batch_indices = count()
        self.step_microseconds = []

    def run_iteration(self):
        self.compute_loss(self.model, next(self.batch_indices)).backward()
        start = time.perf_counter()
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        self.optimizer.step()
        self.step_microseconds.append(1e6 * (time.perf_counter() - start))
        self.optimizer.zero_grad()


def make_loops(case, initial_model, compute_loss, lr):
    class_name = case.removeprefix("clip+")
    max_grad_norm = 1.0 if case.startswith("clip+") else None
    model = copy.deepcopy(initial_model)
    optimizer = make_talweg_optimizer(class_name, model.parameters(), lr=lr, max_grad_norm=max_grad_norm)
    loops = {"talweg": TrainingLoop(model, compute_loss, optimizer)}
    for mode in ("for-loop", "fused" if class_name in FUSED_CLASSES else "foreach"):
        model = copy.deepcopy(initial_model)
        optimizer = make_torch_optimizer(class_name, model.parameters(), mode, lr=lr)
        loops[mode] = TrainingLoop(model, compute_loss, optimizer, max_grad_norm)
    return loops


def report_case(case, initial_model, compute_loss, args):
    loops = make_loops(case, initial_model, compute_loss, args.lr)
    for loop in loops.values():
        for _ in range(args.warmup):
            loop.run_iteration()
        loop.step_microseconds.clear()

    calls = {name: loop.run_iteration for name, loop in loops.items()}
    times = time_interleaved(calls, args.seconds, args.rounds)
    assert loops["talweg"].optimizer.plan().backends == {"llvm"}
    for name, iteration_time in times.items():
        step_time = statistics.median(loops[name].step_microseconds)
        speedup = "" if name == "talweg" else f"{iteration_time / times['talweg']:.2f}×"
        cells = f"{iteration_time / 1e3:,.2f}", f"{step_time / 1e3:,.2f}", f"{step_time / iteration_time:.0%}"
        print_row(case, name, *cells, speedup)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    mnist = subparsers.add_parser("mnist")
    mnist.add_argument("directory", type=Path)
    distilgpt2 = subparsers.add_parser("distilgpt2")
    distilgpt2.add_argument("--context", type=int, default=64)
    all_cases = [*CLASSES, *(f"clip+{class_name}" for class_name in CLASSES)]
    for subparser in (mnist, distilgpt2):
        subparser.add_argument("--cases", nargs="+", choices=all_cases)
        subparser.add_argument("--batch", type=int)
        subparser.add_argument("--warmup", type=int, help="the number of untimed iterations")
        subparser.add_argument("--rounds", type=int)
    mnist.set_defaults(load_problem=load_mnist, cases=["SGD", "AdamW", "clip+AdamW", "NAdam", "RMSprop"])
    mnist.set_defaults(batch=100, lr=1e-3, warmup=100, rounds=15, seconds=0.75)
    distilgpt2.set_defaults(load_problem=load_distilgpt2, cases=["AdamW", "clip+AdamW"])
    distilgpt2.set_defaults(batch=2, lr=5e-5, warmup=1, rounds=5, seconds=0)
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    title, model, compute_loss = args.load_problem(args)
    print_header(title, "optimizer", "iteration, ms", "step, ms", "step's share", "talweg's speedup")
    for case in args.cases:
        report_case(case, model, compute_loss, args)


if __name__ == "__main__":
    main()
