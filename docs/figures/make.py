"""Run the experiments of docs/guide.md, redraw their figures, and print their measurements.

    python docs/figures/make.py [NAME ...]

An experiment is a function that draws on a figure and returns its measurements by name.
"""

import argparse
import functools
import io
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits

import talweg
from talweg import ArrayOptimizer, Moment, Square, schedules
from talweg.lab import style
from talweg.lab.optimizer_spec import parse_spec
from talweg.lab.paths.panels import draw_losses, draw_trajectories
from talweg.lab.paths.plot import quantize_colors
from talweg.lab.paths.surfaces import Surface, find_surface
from talweg.lab.paths.trajectories import compute_trajectories
from talweg.ops import sqrt

EXPERIMENTS = {}
RC_PARAMS = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "legend.frameon": False,
}


def register_experiment(name):
    def add_to_registry(function):
        EXPERIMENTS[name] = function
        return function

    return add_to_registry


def run_optimizer(start, gradient, steps, rule, **hyperparameters):
    """Return the weights before each step and after the last. `gradient` is a function of the weights."""
    weights = np.array(start, np.float64)
    optimizer = ArrayOptimizer(weights, rule, **hyperparameters)
    history = [weights.copy()]
    for _ in range(steps):
        optimizer.step(gradient(weights))
        history.append(weights.copy())
    return np.array(history)


def measure_step_sizes(rule, steps, **hyperparameters):
    """Return the size of each step under a constant gradient, in units of lr."""
    return -np.diff(run_optimizer([0], np.ones_like, steps, rule, lr=1, **hyperparameters)[:, 0])


def run_rules(surface, *rules):
    """Return the trajectories of `rules`, or of the surface's default rules."""
    return compute_trajectories(surface, [parse_spec(rule) for rule in rules or surface.rules])


def draw_panels(figure, surface, trajectories):
    """Draw the two panels of `talweg paths`."""
    surface_axes, loss_axes = figure.subplots(1, 2, width_ratios=(4, 3))
    draw_trajectories(surface_axes, surface, trajectories)
    draw_losses(loss_axes, surface, trajectories)
    surface_axes.set_title(f"f = {surface.text}")
    figure.legend(*loss_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=9)


def plot_curves(axes, curves, x=None, show_markers=False):
    """Plot each named curve against `x`, by default its indices."""
    get_style = style.get_marked_style if show_markers else style.get_line_style
    for index, (name, curve) in enumerate(curves.items()):
        axes.plot(np.arange(len(curve)) if x is None else x, curve, label=name, **get_style(index))
    axes.legend(handlelength=3, fontsize=9)


def find_first_index(mask):
    """Return the index of the first true element of `mask`, or None."""
    return int(mask.argmax()) if mask.any() else None


class LeastSquares:
    """A noisy linear regression on 1,000 samples. Each row of the weights is an independent run."""

    def __init__(self, features):
        self.rng = np.random.default_rng(0)
        self.inputs = self.rng.normal(size=(1000, features))
        self.targets = self.inputs @ np.full(features, 2.0) + self.rng.normal(size=1000)
        self.solution = np.linalg.lstsq(self.inputs, self.targets)[0]

    def compute_gradient(self, weights, batch_size=None):
        if batch_size is None:
            return (weights @ self.inputs.T - self.targets) @ self.inputs / len(self.inputs)
        rows = self.rng.integers(len(self.inputs), size=(len(weights), batch_size))
        inputs = self.inputs[rows]
        errors = np.einsum("rbf,rf->rb", inputs, weights) - self.targets[rows]
        return np.einsum("rbf,rb->rf", inputs, errors) / batch_size


@functools.cache
def load_digit_features():
    images, labels = load_digits(return_X_y=True)
    return np.column_stack([images / 16, np.ones(len(images))]), np.eye(10)[labels]


def train_classifier(rule, steps, batch_size=None, log_interval=None, **hyperparameters):
    """Train softmax regression on 8 × 8 digits, and return the loss at every `log_interval` steps."""
    images, labels = load_digit_features()
    rng = np.random.default_rng(0)

    def compute_log_probabilities(weights, rows=slice(None)):
        scores = images[rows] @ weights
        scores -= scores.max(axis=1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))

    def compute_gradient(weights):
        rows = rng.integers(len(images), size=batch_size) if batch_size else slice(None)
        return (
            images[rows].T
            @ (np.exp(compute_log_probabilities(weights, rows)) - labels[rows])
            / (batch_size or len(images))
        )

    history = run_optimizer(np.zeros((65, 10)), compute_gradient, steps, rule, **hyperparameters)
    return np.array(
        [
            -(compute_log_probabilities(weights) * labels).sum() / len(images)
            for weights in history[:: log_interval or steps]
        ]
    )


def plot_builtin_surface(name, figure):
    surface = find_surface(name)
    trajectories = run_rules(surface)
    draw_panels(figure, surface, trajectories)
    return {trajectory.spec.label: trajectory.losses[-1] for trajectory in trajectories}


EXPERIMENTS |= {name: functools.partial(plot_builtin_surface, name) for name in ("parabola", "saddle")}


@register_experiment("batches")
def plot_batches(figure):
    left, right = figure.subplots(1, 2)
    problem = LeastSquares(2)
    sizes = {"batch of 1": 1, "batch of 16": 16, "all 1,000": None}
    results = {}
    for index, (name, batch_size) in enumerate(sizes.items()):
        gradient = functools.partial(problem.compute_gradient, batch_size=batch_size)
        runs = run_optimizer(np.tile([-2.0, 0.0], (100, 1)), gradient, 100, "sgd", lr=0.1)
        left.plot(*runs[:, 0].T, label=name, **style.get_line_style(index), linewidth=1.2 + 0.5 * index)
        results[f"scatter, {name}"] = np.sqrt(np.square(runs[-1] - problem.solution).sum(axis=1).mean())
    left.annotate("start", (-2, 0), (0, -14), textcoords="offset points", ha="center")
    left.set(title="SGD on least squares", xlabel="first weight", ylabel="second weight", ylim=(-0.5, None))
    left.legend(handlelength=3)

    # Each sample adds a random linear term to a double well. In the mean, the minimum at -1 is lower.
    rng = np.random.default_rng(0)
    tilts = rng.normal(0, 3, 1000)
    tilts += 0.4 - tilts.mean()
    escaped = {}
    for name, batch_size in sizes.items():

        def compute_gradient(x, batch_size=batch_size):
            return 4 * x * (x * x - 1) + (
                rng.choice(tilts, (len(x), batch_size)).mean(axis=1) if batch_size else 0.4
            )

        escaped[name] = 100 * (run_optimizer(np.ones(200), compute_gradient, 1000, "sgd", lr=0.06) < 0).mean(
            axis=1
        )
        results[f"% at the global minimum, {name}"] = escaped[name][-1]
    title = "Escaping the local minimum of (x² − 1)² + 0.4x"
    plot_curves(right, escaped)
    right.set(title=title, xlabel="step", ylabel="% of 200 runs at the global minimum")
    right.set(ylim=(-4, 100))
    return results


@register_experiment("decay")
def plot_decay(figure):
    problem = LeastSquares(5)
    steps = 10_000
    runs = {
        "SGD, lr = 0.05": (1, 0.05),
        "SGD, lr = 0.05 / (1 + 0.05t)": (1, schedules.inverse_time(0.05, 0.05)),
        "SGD, lr = 0.05 · 0.9ᵗ": (1, schedules.exponential(0.05, 0.9)),
        "all samples, lr = 0.05": (None, 0.05),
    }
    errors = {}
    for name, (batch_size, lr) in runs.items():
        gradient = functools.partial(problem.compute_gradient, batch_size=batch_size)
        history = run_optimizer(np.zeros((20 if batch_size else 1, 5)), gradient, steps, "sgd", lr=lr)
        errors[name] = np.square(history[1:] - problem.solution).sum(axis=2).mean(axis=1)
    axes = figure.subplots()
    plot_curves(axes, errors, np.arange(1, steps + 1))
    axes.set(
        title="Least squares, mean of 20 runs", xlabel="step", ylabel="squared distance from the solution"
    )
    axes.set(xscale="log", yscale="log", ylim=(1e-5, 50))
    return {name: error[-1] for name, error in errors.items()}


@register_experiment("valley")
def plot_valley(figure):
    surface = replace(find_surface("ravine"), steps=150, view=((-10, 6), (-4, 4)))
    trajectories = run_rules(
        surface, "sgd:lr=0.075", "momentum:lr=0.075,momentum=0.5", "momentum:lr=0.075,momentum=0.9"
    )
    draw_panels(figure, surface, trajectories)
    results = {}
    for trajectory in trajectories:
        results[f"steps to 1e-4, {trajectory.spec.label}"] = find_first_index(trajectory.losses < 1e-4)
        results[f"travel across, {trajectory.spec.label}"] = np.abs(np.diff(trajectory.points[:, 1])).sum()
    return results


@register_experiment("obstacles")
def plot_obstacles(figure):
    left, right = figure.subplots(1, 2)
    rules = "sgd:lr=0.03", "momentum:lr=0.03,momentum=0.9"
    saddle = replace(find_surface("saddle"), steps=90, view=((-3, 2), (-0.9, 2.9)))
    bumps = Surface("x²/8 + sin(2x)/3", (4.2,), 90, view=((-3, 5),))
    draw_trajectories(left, saddle, run_rules(saddle, *rules))
    bump_trajectories = run_rules(bumps, *rules)
    draw_trajectories(right, bumps, bump_trajectories)
    left.set_title(f"A saddle, 90 steps: {saddle.text}")
    right.set_title(f"A shallow minimum: {bumps.text}")
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=2, handlelength=3)
    results = {}
    for trajectory, bump_trajectory in zip(run_rules(replace(saddle, steps=200), *rules), bump_trajectories):
        results[f"steps off the saddle, {trajectory.spec.rule.name}"] = find_first_index(
            trajectory.points[:, 1] > 1
        )
        results[f"loss among bumps, {trajectory.spec.rule.name}"] = bump_trajectory.losses[-1]
    return results


@register_experiment("vectors")
def plot_vectors(figure):
    """Draw the second step of momentum and of NAG. Their first steps are equal."""
    surface = Surface("x²/2 + 2y²", (-3.0, 1.0), 2, view=((-3.4, 0.3), (-1.15, 1.35)))
    lr = 0.2
    mu = 0.9
    results = {}
    for axes, rule, title in zip(figure.subplots(1, 2), ("momentum", "nag"), ("Momentum", "NAG")):
        (trajectory,) = run_rules(surface, f"{rule}:lr={lr},momentum={mu}")
        previous_point, point, next_point = trajectory.points
        look_ahead = point + mu * (point - previous_point)
        gradient_point = look_ahead if rule == "nag" else point
        gradient_step = -lr * surface.formula.evaluate_with_gradient(gradient_point)[1]
        results[f"gap between the sum and the step, {rule}"] = np.abs(
            look_ahead + gradient_step - next_point
        ).max()
        results[f"loss, {rule}"] = trajectory.losses[-1]

        draw_trajectories(axes, surface, [])
        axes.set(title=f"{title}: the gradient is taken at {'θ + μv' if rule == 'nag' else 'θ'}", aspect=1)
        draw_arrow(axes, previous_point, point, "0.4", "last step, v", (8, 4))
        draw_arrow(axes, point, look_ahead, style.COLORS[0], "μv", (-22, -8))
        draw_arrow(
            axes,
            look_ahead,
            look_ahead + gradient_step,
            style.COLORS[1],
            f"−lr·∇f({'θ + μv' if rule == 'nag' else 'θ'})",
            (0, -18),
        )
        draw_arrow(axes, point, next_point, "black", "new step", (6, 5))
        axes.plot(
            *gradient_point, "*", color=style.COLORS[1], markersize=15, markeredgecolor="white", zorder=7
        )
        axes.annotate("θ", point, (-16, -2), textcoords="offset points", fontsize=11)
    return results


def draw_arrow(axes, tail, head, color, name, offset):
    arrow_style = {"arrowstyle": "-|>", "color": color, "linewidth": 2, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", head, tail, arrowprops=arrow_style)
    axes.annotate(name, (tail + head) / 2, offset, textcoords="offset points", color=color, fontsize=11)


@register_experiment("nesterov")
def plot_nesterov(figure):
    surface = replace(find_surface("ravine"), steps=100)
    trajectories = run_rules(surface, "momentum:lr=0.02", "nag:lr=0.02")
    draw_panels(figure, surface, trajectories)
    results = {}
    for trajectory in trajectories:
        results[f"overshoot across, {trajectory.spec.label}"] = -trajectory.points[:, 1].min()
        results[f"overshoot along, {trajectory.spec.label}"] = trajectory.points[:, 0].max()
    return results


@register_experiment("adagrad")
def plot_adagrad(figure):
    left, right = figure.subplots(1, 2)
    frequencies = np.geomspace(0.5, 0.005, 7)
    errors = {}
    for rule, lr in (("sgd", 0.02), ("sgd", 0.3), ("count_scaled", 0.5), ("adagrad", 0.5)):
        rng = np.random.default_rng(0)

        def compute_gradient(weights, rng=rng):  # one sample per run; every true weight is 1
            inputs = rng.random(weights.shape) < frequencies
            residuals = (inputs * (weights - 1)).sum(axis=1) + rng.normal(0, 0.5, len(weights))
            return inputs * residuals[:, None]

        weights = run_optimizer(np.zeros((200, 7)), compute_gradient, 2000, rule, lr=lr)[-1]
        errors[f"{rule} lr={lr}"] = np.square(weights - 1).mean(axis=0)
    plot_curves(left, errors, frequencies, show_markers=True)
    left.set(
        title="After 2,000 sparse samples",
        xlabel="fraction of samples that have the feature",
        ylabel="squared error of its weight",
    )
    left.set(xscale="log", yscale="log")
    results = {f"rarest, {name}": error[-1] for name, error in errors.items()}
    results |= {f"commonest, {name}": error[0] for name, error in errors.items()}

    sizes = {rule: measure_step_sizes(rule, 10_000) for rule in ("adagrad", "rmsprop")}
    results |= {f"last step, {rule}": size[-1] for rule, size in sizes.items()}
    plot_curves(right, sizes, np.arange(1, 10_001))
    right.set(title="Constant gradient", xlabel="step", ylabel="step size / lr")
    right.set(xscale="log", yscale="log")
    return results


@register_experiment("epsilon")
def plot_epsilon(figure):
    gradients = np.geomspace(1e-10, 1, 101)
    forms = {
        "√s + 10⁻⁸ (the default)": {"eps": 1e-8},
        "√(s + 10⁻⁶) (eps_inside=True)": {"eps": 1e-6, "eps_inside": True},
        "√s + 10⁻³": {"eps": 1e-3},
    }
    sizes = {}
    for name, form in forms.items():
        before, after = run_optimizer(0 * gradients, lambda _: gradients, 1000, "rmsprop", lr=1, **form)[-2:]
        sizes[name] = before - after
    axes = figure.subplots()
    plot_curves(axes, sizes, gradients)
    axes.set(
        title="RMSProp with a constant gradient, by divisor",
        xlabel="gradient magnitude",
        ylabel="size of step 1,000 / lr",
    )
    axes.set(xscale="log")
    return {f"step at a gradient of 1e-5, {name}": size[50] for name, size in sizes.items()}


@register_experiment("rprop")
def plot_rprop(figure):
    results = {}
    for axes, batch_size, steps in zip(figure.subplots(1, 2, sharey=True), (None, 16), (100, 1000)):
        log_interval = steps // 50
        title = f"batches of {batch_size}" if batch_size else "full batches"
        losses = {}
        for rule in ("rprop", "rmsprop", "sgd"):
            _, best_lr = min(
                (train_classifier(rule, steps, batch_size, lr=lr)[-1], lr) for lr in (1e-3, 1e-2, 0.1, 1, 10)
            )
            losses[f"{rule} lr={best_lr:g}"] = train_classifier(
                rule, steps, batch_size, log_interval, lr=best_lr
            )
        labels = {"title": f"Digits, {title}", "xlabel": "step", "ylabel": "training loss", "yscale": "log"}
        plot_curves(axes, losses, np.arange(0, steps + 1, log_interval))
        axes.set(**labels)
        results |= {f"{title}, {name.split()[0]}": loss[-1] for name, loss in losses.items()}
    return results


@register_experiment("adadelta")
def plot_adadelta(figure):
    left, right = figure.subplots(1, 2, sharey=True)

    def get_final_loss(rule, **hyperparameters):
        return train_classifier(rule, 600, 32, **hyperparameters)[-1]

    lrs = np.geomspace(1e-4, 1e2, 7)
    epsilons = np.geomspace(1e-10, 1e-2, 5)
    losses_by_lr = {rule: [get_final_loss(rule, lr=lr) for lr in lrs] for rule in ("sgd", "adagrad", "adam")}
    losses_by_eps = [get_final_loss("adadelta", eps=eps) for eps in epsilons]
    untuned = get_final_loss("adadelta")
    left.axhline(untuned, color="black", linewidth=1, label="adadelta, defaults")
    plot_curves(left, losses_by_lr, lrs, show_markers=True)
    left.set(title="Digits, 600 batches of 32", xlabel="lr", ylabel="training loss")
    left.set(xscale="log", yscale="log")
    right.plot(epsilons, losses_by_eps, "kD-", markersize=4)
    right.annotate("default", (1e-6, untuned), (6, 6), textcoords="offset points")
    right.set(xscale="log", xlabel="eps", title="Adadelta at lr = 1")
    results = {"adadelta, defaults": untuned} | {
        f"adadelta eps={e:g}": v for e, v in zip(epsilons, losses_by_eps)
    }
    results |= {f"{rule}, defaults": get_final_loss(rule) for rule in losses_by_lr}
    return results | {f"{rule}, best lr": min(losses) for rule, losses in losses_by_lr.items()}


@talweg.rule
def uncorrected_adam(x, g, m: Moment, v: Square, *, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8):
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    return x - lr * m / (sqrt(v) + eps), m, v


@register_experiment("bias")
def plot_bias(figure):
    left, right = figure.subplots(1, 2)
    optimizer = ArrayOptimizer(np.zeros(1), "adam")
    moments = []
    for _ in range(40):
        optimizer.step(np.ones(1))
        moments.append(optimizer.state_dict()["state"]["weights"]["m"].item())
    t = np.arange(1, 41)
    curves = {"corrected: m / (1 − β₁ᵗ)": moments / (1 - 0.9**t), "m": moments}
    labels = {"title": "Adam's first moment with a constant gradient", "xlabel": "step", "ylim": (0, 1.1)}
    plot_curves(left, curves, t)
    left.set(ylabel="moment / gradient", **labels)
    sizes = {
        "adam": measure_step_sizes("adam", 5000),
        "without either correction": measure_step_sizes(uncorrected_adam, 5000),
    }
    labels = {"title": "The resulting steps", "xlabel": "step", "ylim": (0, None), "xscale": "log"}
    plot_curves(right, sizes, np.arange(1, 5001))
    right.set(ylabel="step size / lr", **labels)
    uncorrected_sizes = sizes["without either correction"]
    return {
        "first moment": moments[0],
        "first step": uncorrected_sizes[0],
        "longest step": uncorrected_sizes.max(),
    }


@register_experiment("nadam")
def plot_nadam(figure):
    left, right = figure.subplots(1, 2)
    forms = ("dozat", "ruder", "constant")
    sizes = {"adam": measure_step_sizes("adam", 20)}
    sizes |= {f"nadam form={form}": measure_step_sizes("nadam", 20, form=form) for form in forms}
    labels = {"title": "Constant gradient", "xlabel": "step", "xticks": [1, 5, 10, 15, 20]}
    plot_curves(left, sizes, np.arange(1, 21), show_markers=True)
    left.set(ylabel="step size / lr", **labels)
    surface = replace(find_surface("ravine"), steps=100)
    trajectories = run_rules(surface, "adam:lr=0.4", *(f"nadam:lr=0.4,form={form}" for form in forms))
    draw_losses(right, surface, trajectories)
    right.set_title("In the ravine, at lr = 0.4")
    results = {f"first step, {name}": size[0] for name, size in sizes.items()}
    return results | {
        f"overshoot across, {name}": -trajectory.points[:, 1].min()
        for name, trajectory in zip(sizes, trajectories)
    }


@register_experiment("muon")
def plot_muon(figure):
    """Plot the singular values of each rule's first step. Those of the gradient go from 1 to 0.01."""
    size = 32
    rng = np.random.default_rng(0)
    left_vectors, right_vectors = np.linalg.qr(rng.normal(size=(2, size, size)))[0]
    gradient = left_vectors * np.geomspace(1, 1e-2, size) @ right_vectors.T
    spectra = {}
    for rule in ("sgd", "adam", "muon"):
        step = run_optimizer(np.zeros_like(gradient), lambda _: gradient, 1, rule)[1]
        singular_values = np.linalg.svdvals(step)
        spectra[rule] = singular_values / singular_values[0]
    axes = figure.subplots()
    plot_curves(axes, spectra, np.arange(1, size + 1), show_markers=True)
    axes.set(title="The first step on a 32 × 32 matrix", xlabel="index of the singular value")
    axes.set(ylabel="singular value / largest singular value", yscale="log")
    return {f"median / largest, {rule}": np.median(spectrum) for rule, spectrum in spectra.items()}


def save_figure(figure, file):
    """Save `figure` as a palette PNG, which is a third of the size of an RGB one."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=100)
    quantize_colors(Image.open(buffer)).save(file, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    names = parser.parse_args().names or EXPERIMENTS
    unknown_names = set(names) - set(EXPERIMENTS)
    if unknown_names:
        parser.error(f"no experiment is named {', '.join(sorted(unknown_names))}")
    matplotlib.rcParams.update(RC_PARAMS)
    for name in names:
        figure = Figure(figsize=(9, 3.9), layout="constrained")
        print(name)
        for description, value in EXPERIMENTS[name](figure).items():
            print(f"    {description}: {'never' if value is None else format(value, '.4g')}")
        save_figure(figure, Path(__file__).with_name(f"{name}.png"))


if __name__ == "__main__":
    main()
