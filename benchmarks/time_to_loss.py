"""Wall time to the held-out loss of a tuned torch.optim.AdamW, for talweg's rules.

python -m benchmarks.time_to_loss transformer
python -m benchmarks.time_to_loss convnet MNIST_DIRECTORY
python -m benchmarks.time_to_loss transformer --tune [--workers 16] [--device cuda]

Every run has its own complete warm-up and linear decay. Tuning selects on validation data, with other seeds
than the measurement, which reports test loss. Times exclude evaluation and kernel compilation.
"""

import argparse
import functools
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.grid_search import TrialRunner, find_edge_names, search_min_steps, search_settings
from benchmarks.timing import print_header, print_row
from talweg import lab, rules
from talweg.lab import style
from talweg.lab.comparison.code_snippets import Schedule, create_optimizer, create_scheduler
from talweg.lab.comparison.training import Trainer
from talweg.lab.optimizer_spec import OptimizerSpec

BASELINE = "torch_adamw"
MAX_GRAD_NORM = 1.0
TUNING_SEEDS = (100, 101, 102)
COMPILATION_STEPS = 12
CURVE_POINT_COUNT = 10
LABELS = {
    BASELINE: "torch AdamW (fused)",
    "muon": "talweg Muon",
    "normuon": "talweg NorMuon",
    "soap": "talweg SOAP",
}

MOMENTUM_GRID = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
GRIDS = {
    "lr": tuple(
        float(f"{digits}e{power}") for power in range(-4, 0) for digits in (1, 1.5, 2.2, 3.3, 4.7, 6.8)
    ),
    "momentum": MOMENTUM_GRID,
    "beta1": MOMENTUM_GRID,
    "beta2": (0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999),
    "warmup": (0, 0.03, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8),
    "weight_decay": (0, 0.01, 0.03, 0.1, 0.3, 1, 3),
}

# The settings that are measured, and the starting points of --tune, which prints replacements for them.
# `warmup` is a fraction of `steps`. The baseline's `steps` define the target loss.
SETTINGS = {
    "transformer": {
        BASELINE: {
            "steps": 800,
            "lr": 0.022,
            "beta1": 0.8,
            "beta2": 0.99,
            "warmup": 0.3,
            "weight_decay": 0.1,
        },
        "muon": {"steps": 420, "lr": 0.047, "momentum": 0.8, "warmup": 0.1, "weight_decay": 0.1},
        "normuon": {"steps": 400, "lr": 0.047, "momentum": 0.8, "warmup": 0.03, "weight_decay": 0.1},
        "soap": {"steps": 400, "lr": 0.033, "beta1": 0.8, "beta2": 0.99, "warmup": 0.3, "weight_decay": 0.1},
    },
    "convnet": {
        BASELINE: {"steps": 800, "lr": 0.01, "beta1": 0.8, "beta2": 0.99, "warmup": 0.1, "weight_decay": 0.1},
        "muon": {"steps": 560, "lr": 0.015, "momentum": 0.8, "warmup": 0.1, "weight_decay": 0.1},
        "normuon": {"steps": 560, "lr": 0.015, "momentum": 0.8, "warmup": 0.1, "weight_decay": 0.1},
        "soap": {"steps": 520, "lr": 0.01, "beta1": 0.8, "beta2": 0.99, "warmup": 0.1, "weight_decay": 0.1},
    },
}


def make_convnet(image_side, class_count):
    """Return three convolutions with batch normalization, and a linear head, for flattened square images."""
    layers = [nn.Unflatten(1, (1, image_side, image_side))]
    for in_channels, out_channels in ((1, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        image_side = (image_side + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(out_channels * image_side**2, class_count))


@functools.cache
def get_trainer(problem_name, data_path, device):
    if problem_name == "transformer":
        return Trainer(lab.text(data_path), device)
    problem = lab.mnist(data_path)
    images, labels = problem.train
    make_model = functools.partial(make_convnet, round(images.shape[1] ** 0.5), int(labels.max()) + 1)
    return Trainer(replace(problem, model=make_model, batch_size=128), device)


def create_baseline(hyperparameters, schedule, model):
    """Return torch's fused AdamW with `clip_grad_norm_`, and with no weight decay on vectors."""
    parameters = list(model.parameters())
    groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups,
        lr=hyperparameters["lr"],
        betas=(float(hyperparameters["beta1"]), float(hyperparameters["beta2"])),
        weight_decay=hyperparameters["weight_decay"],
        fused=True,
    )

    def clip_gradients(*_):
        nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)

    optimizer.register_step_pre_hook(clip_gradients)
    return optimizer, create_scheduler(optimizer, schedule)


def run_trial(trainer_arguments, name, settings, seed, split="validation", point_count=1):
    """Train with the optimizer `name`, and return its loss on `split`, its seconds and its curve."""
    hyperparameters = dict(settings)
    schedule = Schedule("linear", hyperparameters.pop("steps"), hyperparameters.pop("warmup"))
    if name == BASELINE:
        factory = functools.partial(create_baseline, hyperparameters, schedule)
    else:
        spec = OptimizerSpec(rules.find(name)).with_hyperparameters(
            **hyperparameters, max_grad_norm=MAX_GRAD_NORM
        )
        factory = functools.partial(create_optimizer, spec, schedule)
    trainer = get_trainer(*trainer_arguments)
    run = trainer.train_model(
        factory, seed, schedule.total_steps, scored_splits=[split], point_count=point_count
    )
    return {
        "loss": float("inf") if run.has_diverged else run.scores[split].loss,
        "seconds": run.curve[-1].seconds,
        "curve": [(point.seconds, point.validation_loss) for point in run.curve[1:]],
    }


def plot_curves(results, title, path):
    """Save each optimizer's validation loss against its training time, both averaged over the seeds."""
    from matplotlib.figure import Figure

    figure = Figure((7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for index, (name, runs) in enumerate(results.items()):
        seconds, losses = np.mean([run["curve"] for run in runs], axis=0).T
        axes.plot(seconds, losses, label=LABELS[name], **style.get_marked_style(index))
        if name == BASELINE:
            axes.axhline(losses[-1], color="0.6", linewidth=0.8, zorder=0)
    axes.set(title=f"{title}: mean of {len(results[BASELINE])} seeds", xlim=(0, None))
    axes.set(xlabel="training time (seconds)", ylabel="held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def measure_optimizers(trainer_arguments, settings_by_name, seed_count, figure_path=None):
    """Print the test loss and time of each optimizer. They alternate, so that load affects them equally."""
    for name, settings in settings_by_name.items():
        run_trial(trainer_arguments, name, settings | {"steps": COMPILATION_STEPS}, 0)
    point_count = CURVE_POINT_COUNT if figure_path else 1
    results = {name: [] for name in settings_by_name}
    for seed in range(seed_count):
        for name, settings in settings_by_name.items():
            results[name].append(run_trial(trainer_arguments, name, settings, seed, "test", point_count))
            print(f"{name}, seed {seed}: {results[name][-1]['loss']:.4f}", file=sys.stderr)
    if figure_path:
        plot_curves(results, trainer_arguments[0], figure_path)

    def get_mean(name, key):
        return statistics.fmean(result[key] for result in results[name])

    print_header(
        "optimizer", "steps", "test loss", "range over seeds", "seconds", "time to the baseline's loss"
    )
    for name, settings in settings_by_name.items():
        losses = [result["loss"] for result in results[name]]
        speedup = f"{get_mean(BASELINE, 'seconds') / get_mean(name, 'seconds'):.2f}× sooner"
        outcome = speedup if get_mean(name, "loss") <= get_mean(BASELINE, "loss") else "not reached"
        print_row(
            name,
            settings["steps"],
            f"{get_mean(name, 'loss'):.4f}",
            f"{min(losses):.4f} to {max(losses):.4f}",
            f"{get_mean(name, 'seconds'):.1f}",
            "" if name == BASELINE else outcome,
        )


def tune_optimizers(runner, settings_by_name, search_seeds):
    """Tune every optimizer, find the fewest steps in which each rule reaches the baseline, and print both."""

    def tune_hyperparameters(name, settings):
        return search_settings(
            functools.partial(runner.get_losses, name, seeds=search_seeds), settings, GRIDS
        )

    def get_mean_loss(name, settings):
        return runner.get_losses(name, [settings], TUNING_SEEDS)[0]

    def tune_steps(name, settings):
        """Retune once at the step count that is found, because the optimum moves with the run's length."""
        if name == BASELINE:
            return settings
        search_steps = functools.partial(
            search_min_steps, functools.partial(get_mean_loss, name), target_loss, tuned[BASELINE]["steps"]
        )
        return search_steps(tune_hyperparameters(name, search_steps(settings)))

    tuned = runner.map_concurrently(tune_hyperparameters, settings_by_name)
    target_loss = get_mean_loss(BASELINE, tuned[BASELINE])
    tuned = runner.map_concurrently(tune_steps, tuned)

    print_header(
        "optimizer", "steps", "validation loss", "reaches the baseline", "trials", "optimum inside the grid"
    )
    for name, settings in tuned.items():
        loss = get_mean_loss(name, settings)
        edge_names = find_edge_names(settings, GRIDS)
        print_row(
            name,
            settings["steps"],
            f"{loss:.4f}",
            "yes" if loss <= target_loss else "no",
            runner.count_trials(name),
            f"no: {', '.join(edge_names)}" if edge_names else "yes",
        )
    print("\nSETTINGS:", *(f"{name!r}: {settings}," for name, settings in tuned.items()), sep="\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("problem", choices=SETTINGS)
    parser.add_argument(
        "data", nargs="?", help="convnet: MNIST's directory; transformer: an optional text file"
    )
    parser.add_argument("--rules", nargs="*", choices=list(SETTINGS["transformer"])[1:], help="default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3, help="measured runs of each optimizer")
    parser.add_argument("--scale", type=float, default=1, help="multiply all step counts, for a quick check")
    parser.add_argument("--figure", type=Path, help="save the loss curves to this image file")
    parser.add_argument("--tune", action="store_true", help="search for the settings instead of measuring")
    parser.add_argument("--workers", type=int, default=2, help="single-threaded processes for --tune")
    parser.add_argument(
        "--search-seeds", type=int, choices=(1, 2, 3), default=1, help="runs per tuning candidate"
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path("talweg-results/time_to_loss.json"),
        help="finished trials, from which --tune resumes; delete it after changing a rule or a model",
    )
    args = parser.parse_args()
    if args.problem == "convnet" and args.data is None:
        parser.error("convnet needs the directory of MNIST's four files")
    if min(args.seeds, args.workers, args.scale) <= 0:
        parser.error("--seeds, --workers and --scale must be positive")

    settings_by_name = {
        name: settings | {"steps": max(1, round(args.scale * settings["steps"]))}
        for name, settings in SETTINGS[args.problem].items()
        if args.rules is None or name in (BASELINE, *args.rules)
    }
    trainer_arguments = (args.problem, args.data, args.device)
    if args.tune:
        # The standard library's source, and so the transformer's data, depends on the Python version.
        cache_scope = [*trainer_arguments, sys.version.split()[0]]
        trial_function = functools.partial(run_trial, trainer_arguments)
        with TrialRunner(trial_function, args.workers, args.cache, cache_scope) as runner:
            tune_optimizers(runner, settings_by_name, TUNING_SEEDS[: args.search_seeds])
    else:
        measure_optimizers(trainer_arguments, settings_by_name, args.seeds, args.figure)


if __name__ == "__main__":
    main()
