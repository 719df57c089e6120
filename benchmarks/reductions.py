"""Time the rules with reductions against their oracles: python -m benchmarks.reductions [SECTION ...]

speed      `step()` against the oracle's fastest eager mode
bandwidth  `step()` against the time that its memory traffic takes
norms      the cost of `track_norms=True`
memory     the largest temporary of a step, against the largest parameter
compile    the time to the end of the first step of a new rule with reductions
"""

import argparse
import importlib
import time
from statistics import geometric_mean

import torch

import talweg
from benchmarks.baselines import make_parameters
from benchmarks.models import DEFAULT_MODELS
from benchmarks.timing import do_nothing, format_speedup, print_header, print_row, time_interleaved
from talweg import Moment, PerRow, optim
from talweg.ops import mean, norm, sqrt

FOREACH_MODES = [{"foreach": False}, {"foreach": True}]
ORACLES = {
    "Adafactor": ("torch.optim", "Adafactor", FOREACH_MODES),
    "LAMB": ("timm.optim", "Lamb", FOREACH_MODES),
    "StableAdamW": (
        "optimi",
        "StableAdamW",
        [{"lr": 1e-3, "triton": False} | mode for mode in FOREACH_MODES],
    ),
    # With a constant gradient, its step size would grow until it overflows and raises.
    "Prodigy": ("prodigyopt", "Prodigy", [{"growth_rate": 1.0}]),
    "AdEMAMix": ("pytorch_optimizer", "AdEMAMix", FOREACH_MODES),
    "ASGD": ("torch.optim", "ASGD", FOREACH_MODES),
}
"""For each class: its oracle's module and name, and the keywords of each of the oracle's eager modes."""

PASSES = {
    "Adafactor": [(1, 0), (2, 0), (2, 1)],
    "LAMB": [(1, 0), (4, 0), (4, 3)],
    "StableAdamW": [(2, 0), (4, 3)],
    "Prodigy": [(4, 0), (6, 4)],
}
"""For each pass of each schedule: the numbers of parameter-sized buffers that it must read and write."""
TARGET_CLASSES = list(PASSES)


def time_calls(calls, device):
    synchronize = do_nothing if device == "cpu" else torch.accelerator.synchronize
    return time_interleaved(calls, rounds=3, synchronize=synchronize)


def create_optimizer(class_name, model, device, **options):
    return getattr(optim, class_name)(make_parameters(model, device=device), **options)


def time_against_oracle(class_name, model, device):
    """Return the microseconds per step of talweg, and of the oracle's fastest mode."""
    module_name, oracle_name, modes = ORACLES[class_name]
    oracle_class = getattr(importlib.import_module(module_name), oracle_name)
    calls = {"talweg": create_optimizer(class_name, model, device).step}
    for index, mode in enumerate(modes):
        calls[index] = oracle_class(make_parameters(model, device=device), **mode).step
    times = time_calls(calls, device)
    return times.pop("talweg"), min(times.values())


def report_speed(args):
    print_header("Speedup over the oracle", *args.models, "geometric mean")
    for class_name in args.classes:
        time_pairs = [time_against_oracle(class_name, model, args.device) for model in args.models]
        mean_speedup = geometric_mean(oracle_time / talweg_time for talweg_time, oracle_time in time_pairs)
        print_row(class_name, *(format_speedup(*pair) for pair in time_pairs), f"{mean_speedup:.2f}×")


def create_traffic(passes, element_count, device):
    """Return a function that moves the bytes of `passes` with torch's simplest kernels.

    A buffer that is read and written is negated in place, and one that is only read is summed.
    """
    buffers = [torch.ones(element_count, device=device) for _ in range(max(reads for reads, _ in passes))]

    def move_bytes():
        for read_count, write_count in passes:
            for buffer in buffers[:write_count]:
                buffer.neg_()
            for buffer in buffers[write_count:read_count]:
                buffer.sum()

    return move_bytes


def report_bandwidth(args):
    print_header("Step time / time to move its bytes", *args.large_models)
    for class_name in filter(PASSES.__contains__, args.classes):
        cells = []
        for model in args.large_models:
            optimizer = create_optimizer(class_name, model, args.device)
            element_count = sum(parameter.numel() for parameter in optimizer.param_groups[0]["params"])
            move_bytes = create_traffic(PASSES[class_name], element_count, args.device)
            step_time, move_time = time_calls({0: optimizer.step, 1: move_bytes}, args.device).values()
            cells.append(f"{step_time / move_time:.2f} ({step_time / 1000:.2f} / {move_time / 1000:.2f} ms)")
        print_row(class_name, *cells)


def report_norms(args):
    print_header("Extra time with track_norms=True", *args.large_models)
    for class_name in ["SGD", "AdamW", *args.classes]:
        cells = []
        for model in args.large_models:
            calls = {
                is_on: create_optimizer(class_name, model, args.device, track_norms=is_on).step
                for is_on in (False, True)
            }
            times = time_calls(calls, args.device)
            cells.append(f"{times[True] / times[False] - 1:+.1%} ({times[False] / 1000:.2f} ms without)")
        print_row(class_name, *cells)


def measure_extra_bytes(optimizer):
    """Return the most memory that torch held during the first two steps, beyond the optimizer's state."""
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        optimizer.step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocated_bytes = peak_bytes = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        allocated_bytes += event.nbytes()
        peak_bytes = max(peak_bytes, allocated_bytes)
    state_tensors = {tensor for state in optimizer.state.values() for tensor in state.values()}
    return peak_bytes - sum(tensor.nbytes for tensor in state_tensors)


def report_memory(args):
    print_header("Peak memory beyond the state / size of the parameters", *args.large_models)
    for class_name in args.classes:
        cells = []
        for model in args.large_models:
            optimizer = create_optimizer(class_name, model, args.device)
            parameter_bytes = sum(parameter.nbytes for parameter in optimizer.param_groups[0]["params"])
            cells.append(f"{measure_extra_bytes(optimizer) / 1e6:.2f} / {parameter_bytes / 1e6:.0f} MB")
        print_row(class_name, *cells)


def lars(x, g, m: Moment, *, lr=1.0, momentum=0.9, trust=1e-3):
    m = momentum * m + trust * norm(x) / (norm(g) + 1e-8) * g
    return x - lr * m, m


def row_rmsprop(x, g, v: PerRow, *, lr=1e-2):
    v = 0.99 * v + 0.01 * mean(g**2, axis=-1)
    return x - lr * g / (sqrt(v) + 1e-8), v


def report_compile(args):
    create_optimizer("SGD", "tiny", args.device).step()  # imports the backend
    print_header("Rule", "Seconds to trace, compile and take the first step")
    functions = [lars, row_rmsprop, talweg.rules.adafactor.function, talweg.rules.prodigy.function]
    for function in functions:
        parameters = make_parameters("tiny", device=args.device)
        start = time.perf_counter()
        optim.from_rule(talweg.rule(function))(parameters).step()
        print_row(function.__name__, f"{time.perf_counter() - start:.2f}")


SECTIONS = {
    "compile": report_compile,  # first, while no kernel is cached
    "speed": report_speed,
    "bandwidth": report_bandwidth,
    "norms": report_norms,
    "memory": report_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS))
    parser.add_argument("--classes", nargs="+", default=TARGET_CLASSES, choices=list(ORACLES))
    parser.add_argument("--models", nargs="+", default=[*DEFAULT_MODELS, "resnet50", "minilm"])
    parser.add_argument("--large-models", nargs="+", default=["gpt", "resnet50", "minilm"])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for name, report in SECTIONS.items():
        if name in args.sections or not args.sections:
            report(args)


if __name__ == "__main__":
    main()
