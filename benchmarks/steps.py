"""Time `step()` of every class against torch's fastest mode: python -m benchmarks.steps [MODEL ...]"""

import argparse
from statistics import geometric_mean

import torch

from benchmarks.baselines import (
    CLASSES,
    FUSED_CLASSES,
    make_parameters,
    make_talweg_optimizer,
    make_torch_optimizer,
    supports_torch_mode,
)
from benchmarks.models import DEFAULT_MODELS
from benchmarks.timing import format_speedup, print_header, print_row, time_interleaved


def time_steps(class_name, model, dtype):
    """Return the microseconds per step of talweg, and of torch's fastest mode."""
    # torch's fused SGD leaves most 16-bit elements unchanged, so it is not a valid baseline for them.
    use_fused = class_name in FUSED_CLASSES and (class_name != "SGD" or dtype.itemsize > 2)
    calls = {"talweg": make_talweg_optimizer(class_name, make_parameters(model, dtype)).step}
    for mode in ["fused"] if use_fused else ["for-loop", "foreach"]:
        if supports_torch_mode(class_name, mode):
            calls[mode] = make_torch_optimizer(class_name, make_parameters(model, dtype), mode).step
    times = time_interleaved(calls)
    return times.pop("talweg"), min(times.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(DEFAULT_MODELS))
    parser.add_argument("--classes", nargs="+", default=list(CLASSES))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print_header(f"{args.dtype}, {args.threads} threads", *args.models, "geometric mean")
    for class_name in args.classes:
        time_pairs = [time_steps(class_name, model, getattr(torch, args.dtype)) for model in args.models]
        mean_speedup = geometric_mean(torch_time / talweg_time for talweg_time, torch_time in time_pairs)
        print_row(class_name, *(format_speedup(*pair) for pair in time_pairs), f"{mean_speedup:.2f}×")


if __name__ == "__main__":
    main()
