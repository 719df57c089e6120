"""Time steps on a GPU against torch and the GPU's copy bandwidth: python -m benchmarks.gpu [MODEL ...]

Without a GPU, this command runs the same code as a smoke test:

    TRITON_INTERPRET=1 python -m benchmarks.gpu --device cpu one
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path

import torch

from benchmarks import matrix_steps, reductions
from benchmarks.baselines import (
    CLASSES,
    FUSED_CLASSES,
    assign_gradients,
    make_parameters,
    make_talweg_optimizer,
    make_torch_optimizer,
)
from benchmarks.extras import CASES
from benchmarks.timing import format_speedup, print_header, print_row, time_interleaved
from talweg import optim
from talweg.lab.comparison.language_model import CONTEXT_LENGTH, ByteTransformer, compute_token_loss

STEPS_PER_SYNCHRONIZATION = 10
"""As in training, the host enqueues further work while the GPU is busy."""


def call_repeatedly(call, count):
    for _ in range(count):
        call()


def make_varying_step(optimizer):
    """Return a step whose learning rate and gradient addresses change on every call, as in training."""
    (group,) = optimizer.param_groups
    parameters = group["params"]
    inputs = cycle([(lr, [parameter.grad.clone() for parameter in parameters]) for lr in (1e-3, 2e-3)])

    def run_step():
        group["lr"], gradients = next(inputs)
        assign_gradients(parameters, gradients)
        optimizer.step()

    return run_step


class GpuBenchmark:
    """The measurements on one device. Each `report_*` method prints one table."""

    def __init__(self, device, models):
        self.device = torch.device(device)
        self.models = models
        self.is_gpu = device != "cpu"

    def synchronize(self):
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

    def make_parameters(self, model, dtype=torch.float32):
        return make_parameters(model, dtype, self.device)

    def make_adamw(self, model, dtype=torch.float32, **options):
        return make_talweg_optimizer("AdamW", self.make_parameters(model, dtype), backend="triton", **options)

    def time_calls(self, *calls):
        """Return the median microseconds per call of each function, in order."""
        call_count = STEPS_PER_SYNCHRONIZATION if self.is_gpu else 1
        rounds = 7 if self.is_gpu else 1
        loops = {index: partial(call_repeatedly, call, call_count) for index, call in enumerate(calls)}
        times = time_interleaved(loops, 0.03 * rounds, rounds, self.synchronize)
        return [loop_time / call_count for loop_time in times.values()]

    def measure_speedup(self, talweg_call, baseline_call):
        return format_speedup(*self.time_calls(talweg_call, baseline_call))

    def report_bandwidth(self):
        print_header("AdamW", "GB/s read and written", "copy, GB/s", "ratio")
        source = torch.zeros(2**28 if self.is_gpu else 2**10, device=self.device)
        destination = torch.empty_like(source)
        for model in self.models:
            optimizer = self.make_adamw(model)
            step_time, copy_time = self.time_calls(optimizer.step, partial(destination.copy_, source))
            weight_bytes = sum(parameter.nbytes for parameter in optimizer.param_groups[0]["params"])
            # A step reads the weight, the gradient and two moments, and writes all but the gradient.
            step_bandwidth = 7 * weight_bytes / step_time / 1e3
            copy_bandwidth = 2 * source.nbytes / copy_time / 1e3
            ratio = step_bandwidth / copy_bandwidth
            print_row(model, f"{step_bandwidth:,.0f}", f"{copy_bandwidth:,.0f}", f"{ratio:.0%}")

    def report_classes(self, title, backend, fused_classes=()):
        """Compare with torch's fused mode for `fused_classes`, and with its foreach mode for the others."""
        print_header(title, *self.models)
        for class_name in CLASSES:
            mode = "fused" if class_name in fused_classes else "foreach"
            cells = [self._measure_class(class_name, model, backend, mode) for model in self.models]
            print_row(f"{class_name}, {mode}", *cells)

    def _measure_class(self, class_name, model, backend, mode):
        baseline = make_torch_optimizer(class_name, self.make_parameters(model), mode)
        optimizer = make_talweg_optimizer(class_name, self.make_parameters(model), backend=backend)
        return self.measure_speedup(optimizer.step, baseline.step)

    def report_extras(self):
        print_header("against torch in float32", *self.models)
        for label, case in CASES.items():
            print_row(label, *(self._measure_extra(case, model) for model in self.models))

    def _measure_extra(self, case, model):
        optimizer = self.make_adamw(model, case.dtype, **case.options)
        return self.measure_speedup(optimizer.step, case.make_baseline_step(self.make_parameters(model)))

    def report_varying_inputs(self):
        print_header("against fused=True", *self.models)
        print_row("AdamW, new lr and gradients", *map(self._measure_varying_inputs, self.models))

    def _measure_varying_inputs(self, model):
        baseline = make_torch_optimizer("AdamW", self.make_parameters(model), "fused")
        return self.measure_speedup(make_varying_step(self.make_adamw(model)), make_varying_step(baseline))

    def report_reductions(self):
        print_header("against the oracle's fastest eager mode", *self.models)
        for class_name, (module_name, *_) in reductions.ORACLES.items():
            if importlib.util.find_spec(module_name.partition(".")[0]):
                times = [
                    reductions.time_against_oracle(class_name, model, str(self.device))
                    for model in self.models
                ]
                print_row(class_name, *(format_speedup(*pair) for pair in times))

    def report_matrix_rules(self):
        classes = {"Muon": optim.Muon, "NorMuon": optim.NorMuon, "SOAP": optim.SOAP}
        models = ["4x128", "lora", "gpt2"] if self.is_gpu else ["4x64"]
        baselines = {"torch.optim.Muon": torch.optim.Muon}
        matrix_steps.print_table(
            "steps", classes, baselines, models, str(self.device), matrix_steps.SOAP_PERIOD
        )

    def report_iterations(self):
        """Time training iterations with clipping, on a transformer with the blocks of GPT-2 small."""
        width, layer_count, batch_size = (768, 12, 128) if self.is_gpu else (24, 1, 2)
        tokens = torch.randint(256, (batch_size, CONTEXT_LENGTH), device=self.device)

        def make_iteration(create_optimizer):
            model = ByteTransformer(width, layer_count, head_count=12).to(self.device)
            optimizer = create_optimizer(model)

            def run_iteration():
                optimizer.zero_grad()
                with torch.autocast(self.device.type, torch.bfloat16):
                    loss = compute_token_loss(model(tokens), tokens)
                loss.backward()
                if "max_grad_norm" not in optimizer.defaults:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()

            return run_iteration

        baseline = make_iteration(lambda model: torch.optim.AdamW(model.parameters(), fused=True))
        print_header(f"iteration on {tokens.numel():,} tokens", "against torch's fused AdamW")
        for optimizer_class in (optim.AdamW, optim.Muon):
            iteration = make_iteration(partial(optimizer_class, max_grad_norm=1.0))
            print_row(optimizer_class.__name__, self.measure_speedup(iteration, baseline))

    def time_first_step(self):
        """Return the seconds that the first step takes, including compilation."""
        optimizer = self.make_adamw(self.models[0])
        self.synchronize()
        start = time.perf_counter()
        optimizer.step()
        self.synchronize()
        return time.perf_counter() - start

    def report_first_steps(self):
        model = self.models[0]
        print_header("first step of a new process", model)
        command = [sys.executable, "-m", "benchmarks.gpu", "--first", f"--device={self.device}", model]
        repository_root = Path(__file__).parents[1]
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"TRITON_CACHE_DIR": cache_directory}
            for label in ("Triton's cache empty", "Triton's cache filled"):
                output = subprocess.check_output(command, env=environment, cwd=repository_root, text=True)
                print_row(label, output.strip())


SECTIONS = {
    "bandwidth": GpuBenchmark.report_bandwidth,
    # torch added CUDA support for fused Adagrad later than for its other fused classes.
    "classes": lambda benchmark: benchmark.report_classes(
        "against torch", "triton", FUSED_CLASSES.keys() - {"Adagrad"}
    ),
    "varying": GpuBenchmark.report_varying_inputs,
    "extras": GpuBenchmark.report_extras,
    "reductions": GpuBenchmark.report_reductions,
    "matrices": GpuBenchmark.report_matrix_rules,
    "iterations": GpuBenchmark.report_iterations,
    "eager": lambda benchmark: benchmark.report_classes("the eager backend", "eager"),
    "startup": GpuBenchmark.report_first_steps,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["gpt2", "resnet50", "lora"])
    parser.add_argument("--sections", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--first", action="store_true", help="time only this process's first step")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"--device {args.device} needs a GPU, but torch.cuda.is_available() is False")
    benchmark = GpuBenchmark(args.device, args.models)
    if args.first:
        print(f"{benchmark.time_first_step():.2f} s")
        return
    if benchmark.is_gpu:
        print(f"{torch.cuda.get_device_name(benchmark.device)}, torch {torch.__version__}")
    else:
        print(f"Smoke test on the CPU, torch {torch.__version__}: the times are not meaningful")
    for name in args.sections:
        SECTIONS[name](benchmark)


if __name__ == "__main__":
    main()
