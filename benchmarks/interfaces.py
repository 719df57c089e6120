"""Time each feature through each interface: python -m benchmarks.interfaces [INTERFACE ...]

torch     `step()` of the class
arrays    `ArrayOptimizer.step`
minimize  one iteration on a constant objective, with the copies and the checks that it makes
trainer   the step inside Hugging Face's `Trainer`
fsdp2     `step()` on rank 0 of two single-threaded gloo processes on the loopback interface

The baseline is the fastest PyTorch implementation through the same interface. NumPy has no implementation of
most features, so `arrays` and `minimize` are compared with PyTorch's plain step. Under Trainer and FSDP2 each
step follows a backward pass, so its gradients are new and the caches are as cold as in training.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import talweg
from benchmarks.features import FEATURES
from benchmarks.matrix_steps import get_hidden_shapes
from benchmarks.timing import do_nothing, format_speedup, print_header, print_row
from talweg import optim

ROUNDS = 3
STEPS_PER_RUN = 4
TRAINING_ARGUMENTS = {"max_grad_norm": 0, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
SIZES = {"small": ((4, 64), (4, 64)), "large": ((4, 512), (2, 256))}
"""The layers and width of a transformer, whose hidden matrices are stepped. Matrix rules get the second."""


class SumOfSquares(torch.nn.Module):
    """A module with random parameters and gradients, and a loss that is cheap to compute."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = torch.nn.ParameterList(0.1 * torch.randn(shape) for shape in shapes)
        for weight in self.weights:
            weight.grad = 0.01 * torch.randn_like(weight)

    def forward(self, inputs=None):
        return (sum(weight.square().sum() for weight in self.weights),)


def get_talweg_factory(feature):
    return partial(getattr(optim, feature.class_name), **feature.options)


def time_alternately(feature, *runs):
    """Return the microseconds per step of the first of `runs`, and of the fastest of the others.

    Each run takes a given number of steps, and returns the seconds of each. The first step is not counted.
    """
    step_count = 1 + max(STEPS_PER_RUN, feature.period)
    durations = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, run_durations in zip(runs, durations):
            run_durations += run(step_count)[1:step_count]
    average = statistics.median if feature.period == 1 else statistics.mean
    talweg_time, *peer_times = (1e6 * average(run_durations) for run_durations in durations)
    return talweg_time, min(peer_times, default=None)


def run_steps(step, step_count, prepare_step=do_nothing):
    durations = []
    for _ in range(step_count):
        prepare_step()
        start = time.perf_counter()
        step()
        durations.append(time.perf_counter() - start)
    return durations


def create_run(factory, shapes):
    return partial(run_steps, factory(list(SumOfSquares(shapes).weights)).step)


def get_arrays(shapes):
    weights = SumOfSquares(shapes).weights
    return [weight.detach().numpy() for weight in weights], [weight.grad.numpy() for weight in weights]


def time_torch(feature, shapes):
    factories = [get_talweg_factory(feature), *feature.peers]
    return time_alternately(feature, *(create_run(factory, shapes) for factory in factories))


def time_arrays(feature, shapes):
    weights, gradients = get_arrays(shapes)
    optimizer = talweg.ArrayOptimizer(weights, feature.rule_name, **feature.options)
    run = partial(run_steps, partial(optimizer.step, gradients))
    return time_alternately(feature, run, *(create_run(peer, shapes) for peer in feature.peers))


def time_minimize(feature, shapes):
    weights, gradients = get_arrays(shapes)

    def run_minimize(step_count):
        call_times = []

        def evaluate_objective(point):
            call_times.append(time.perf_counter())
            return 1.0, gradients

        talweg.minimize(
            evaluate_objective, weights, feature.rule_name, max_steps=step_count, **feature.options
        )
        return [end - start for start, end in pairwise(call_times)]

    return time_alternately(feature, run_minimize, *(create_run(peer, shapes) for peer in feature.peers))


def time_trainer(feature, shapes):
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from talweg.optim.huggingface import EvalWeightsCallback, for_trainer

    class StepTimer(TrainerCallback):
        def __init__(self):
            self.durations = []

        def on_pre_optimizer_step(self, *args, **kwargs):
            self.start = time.perf_counter()

        def on_optimizer_step(self, *args, **kwargs):
            self.durations.append(time.perf_counter() - self.start)

    def run_trainer(peer, step_count):
        model, timer = SumOfSquares(shapes), StepTimer()
        with tempfile.TemporaryDirectory() as directory:
            arguments = TrainingArguments(directory, max_steps=step_count, **TRAINING_ARGUMENTS)
            if feature.options.get("cautious_weight_decay"):  # Trainer's default is no decay
                arguments.weight_decay = 0.01
            if peer:
                options = {"optimizers": (peer(list(model.weights)), None), "callbacks": [timer]}
            else:
                optimizer_class = getattr(optim, feature.class_name)
                optimizer = for_trainer(arguments, optimizer_class, module=None, **feature.options)
                options = {"optimizer_cls_and_kwargs": optimizer, "callbacks": [EvalWeightsCallback(), timer]}
            trainer = Trainer(model, arguments, train_dataset=[{"inputs": 0}] * 1000, **options)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return timer.durations

    return time_alternately(feature, *(partial(run_trainer, peer) for peer in (None, *feature.peers)))


def time_fsdp2(feature, shapes, mesh):
    model = fully_shard(SumOfSquares(shapes), mesh=mesh)

    def run_backward():
        model.zero_grad()
        model()[0].backward()
        dist.barrier()

    steps = [get_talweg_factory(feature)(model.parameters()).step]
    for peer in feature.peers:
        with suppress(RuntimeError, AssertionError):  # some peers do not support DTensors
            step = peer(list(model.parameters())).step
            run_steps(step, 2, run_backward)
            steps.append(step)
    return time_alternately(feature, *(partial(run_steps, step, prepare_step=run_backward) for step in steps))


def format_times(talweg_time, peer_time):
    return f"no peer ({talweg_time:,.0f} µs)" if peer_time is None else format_speedup(talweg_time, peer_time)


def report_interface(name, time_feature, args, is_printing=True):
    if is_printing:
        print_header(name, *args.sizes)
    for label in args.features:
        feature = FEATURES[label]
        shape_lists = [get_hidden_shapes(*SIZES[size][feature.is_matrix_rule]) for size in args.sizes]
        cells = [format_times(*time_feature(feature, shapes)) for shapes in shape_lists]
        if is_printing:
            print_row(label, *cells)


def run_rank(rank, store_path, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_path}", world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    report_interface("fsdp2", partial(time_fsdp2, mesh=mesh), args, is_printing=rank == 0)
    dist.destroy_process_group()


INTERFACES = {"torch": time_torch, "arrays": time_arrays, "minimize": time_minimize, "trainer": time_trainer}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("interfaces", nargs="*", choices=[*INTERFACES, "fsdp2"])
    parser.add_argument("--features", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    args = parser.parse_args()
    for name in args.interfaces or [*INTERFACES, "fsdp2"]:
        if name in INTERFACES:
            report_interface(name, INTERFACES[name], args)
        else:
            with tempfile.TemporaryDirectory() as directory:
                torch.multiprocessing.spawn(run_rank, (f"{directory}/store", args), nprocs=2)


if __name__ == "__main__":
    main()
