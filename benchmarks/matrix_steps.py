"""Time the steps of the matrix rules against other implementations: python -m benchmarks.matrix_steps"""

import argparse
import importlib.util
from statistics import geometric_mean

import torch

from benchmarks.timing import do_nothing, format_speedup, print_header, print_row, time_interleaved
from talweg import optim

SOAP_PERIOD = 10
"""SOAP refreshes its bases once in this many steps, so each timed call takes that many."""


def get_hidden_shapes(layer_count, width):
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layer_count


MODELS = {
    "4x64": get_hidden_shapes(4, 64),
    "4x128": get_hidden_shapes(4, 128),
    "2x256": get_hidden_shapes(2, 256),
    "1x512": get_hidden_shapes(1, 512),
    "lora": [(8, 768), (768, 8)] * 48,
    "gpt2": get_hidden_shapes(12, 768),
}
DEFAULT_MODELS = {
    ("muon", "cpu"): ["4x64", "4x128", "2x256", "1x512", "lora"],
    ("soap", "cpu"): ["4x64", "4x128", "2x256"],
    ("muon", "accelerator"): ["4x128", "lora", "gpt2"],
    ("soap", "accelerator"): ["4x128", "gpt2"],
}


class Float32Muon(torch.optim.Optimizer):
    """The algorithm of `torch.optim.Muon` as a loop over tensors, with float32 in place of bfloat16."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})
        self.params = params
        self.momenta = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def step(self, closure=None, lr=1e-3, weight_decay=0.1, momentum=0.95):
        for param, buffer in zip(self.params, self.momenta):
            buffer.lerp_(param.grad, 1 - momentum)
            is_tall = param.shape[0] > param.shape[1]
            update = param.grad.lerp(buffer, momentum)
            update = update.T if is_tall else update
            update.div_(update.norm().clamp(min=1e-7))
            for _ in range(5):
                gram = update @ update.T
                polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
                update = torch.addmm(update, polynomial, update, beta=3.4445)
            scale = max(1, param.shape[0] / param.shape[1]) ** 0.5
            param.mul_(1 - lr * weight_decay).add_(update.T if is_tall else update, alpha=-lr * scale)


def make_matrices(model, device):
    params = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in MODELS[model]]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def time_steps(optimizer_classes, model, device, step_count=1):
    """Return the microseconds per step of each class, from calls that take `step_count` steps."""

    def create_call(optimizer):
        def run_steps():
            for _ in range(step_count):
                optimizer.step()

        return run_steps

    calls = {name: create_call(cls(make_matrices(model, device))) for name, cls in optimizer_classes.items()}
    synchronize = do_nothing if device == "cpu" else torch.accelerator.synchronize
    times = time_interleaved(calls, rounds=3, synchronize=synchronize)
    return {name: time / step_count for name, time in times.items()}


def print_table(title, optimizer_classes, baseline_classes, models, device, step_count=1):
    """Print the baselines' times, and each optimizer's speedup over the fastest of them."""
    print_header(f"{title} on {device}", *baseline_classes, *optimizer_classes)
    speedups = {name: [] for name in optimizer_classes}
    for model in models:
        times = time_steps(baseline_classes | optimizer_classes, model, device, step_count)
        fastest_time = min(times[name] for name in baseline_classes)
        for name in optimizer_classes:
            speedups[name].append(fastest_time / times[name])
        baseline_cells = [f"{times[name]:,.0f} µs" for name in baseline_classes]
        print_row(model, *baseline_cells, *(format_speedup(times[name], fastest_time) for name in speedups))
    mean_cells = [f"{geometric_mean(values):.2f}×" for values in speedups.values()]
    print_row("geometric mean", *[""] * len(baseline_classes), *mean_cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rules", nargs="+", choices=["muon", "soap"], default=["muon", "soap"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--skip-bfloat16", action="store_true", help="leave out torch's Muon, which most CPUs run slowly"
    )
    args = parser.parse_args()
    device_kind = "cpu" if args.device == "cpu" else "accelerator"
    if "muon" in args.rules:
        baselines = {} if args.skip_bfloat16 else {"torch.optim.Muon": torch.optim.Muon}
        baselines["float32 loop"] = Float32Muon
        models = args.models or DEFAULT_MODELS["muon", device_kind]
        print_table("Muon", {"Muon": optim.Muon, "NorMuon": optim.NorMuon}, baselines, models, args.device)
    if "soap" in args.rules:
        if not importlib.util.find_spec("pytorch_optimizer"):
            parser.exit(message="SOAP's baseline needs the package pytorch_optimizer\n")
        from pytorch_optimizer import SOAP

        models = args.models or DEFAULT_MODELS["soap", device_kind]
        print_table(
            "SOAP", {"SOAP": optim.SOAP}, {"pytorch_optimizer": SOAP}, models, args.device, SOAP_PERIOD
        )


if __name__ == "__main__":
    main()
