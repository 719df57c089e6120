"""Plot validation loss against steps, training time and learning rate."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from talweg.lab import style
from talweg.lab.comparison.results import Entry, Results

_MAX_LEGEND_CHARACTERS = 150


def draw_results(results: Results) -> Figure:
    """Return a figure with a row of loss curves and, after tuning, a row of learning-rate sweeps."""
    row_count = 2 if any(entry.trials for entry in results) else 1
    labels = [entry.spec.label + ("" if entry.finite_runs else " (diverged)") for entry in results]
    column_count = max(1, min(4, _MAX_LEGEND_CHARACTERS // (max(map(len, labels), default=0) + 10)))
    legend_height = 0.22 * math.ceil((len(labels) + 1) / column_count)
    figure = Figure(figsize=(12, 4.6 * row_count + legend_height), layout="constrained")
    figure.suptitle(style.escape_mathtext(results.title))
    rows = figure.subplots(row_count, 2, squeeze=False)
    _draw_curves(rows[0], results)
    if row_count == 2:
        _draw_sweep(rows[1, 0], results, "first tuning round", round_index=0)
        _draw_sweep(rows[1, 1], results, "last tuning round", round_index=-1)
    for axes in rows.flat:
        axes.set_ylabel("validation loss")
        axes.grid(alpha=0.25)

    handles = [Line2D([], [], **style.get_marked_style(index)) for index in range(len(labels))]
    if results.common_loss is not None:
        handles.append(rows[0, 1].axhline(results.common_loss, color="0.45", linewidth=0.8))
        labels.append(f"common loss, {results.common_loss:.3g}")
    labels = [style.escape_mathtext(label) for label in labels]
    figure.legend(
        handles, labels, loc="outside lower center", ncols=column_count, frameon=False, handlelength=4
    )
    return figure


def _draw_curves(row: Sequence[Axes], results: Results) -> None:
    """Draw each entry's mean curve, in a band from its lowest to its highest seed."""
    visible_losses = []
    for index, entry in enumerate(results):
        curves = [run.curve for run in entry.finite_runs or entry.runs[:1]]
        losses = np.array([[point.validation_loss for point in curve] for curve in curves])
        steps = np.array([point.step for point in curves[0]])
        seconds = np.mean([[point.seconds for point in curve] for curve in curves], axis=0)
        line_style = style.get_marked_style(index)
        marker_interval = max(1, len(steps) // 8)
        for axes, x in zip(row, (steps, seconds)):
            axes.plot(
                x, losses.mean(axis=0), **line_style, markevery=(index % marker_interval, marker_interval)
            )
            if len(curves) > 1:
                axes.fill_between(
                    x, losses.min(0), losses.max(0), color=line_style["color"], alpha=0.12, linewidth=0
                )
        if entry.finite_runs:  # the first quarter of a run would compress the final differences
            visible_losses += list(losses[:, len(steps) // 4 :].flat)
    for axes, label in zip(row, ("steps", "seconds of training")):
        axes.set_xlabel(label)
        axes.set_xlim(left=0)
        _set_loss_limits(axes, visible_losses)
    row[0].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))


def _draw_sweep(axes: Axes, results: Results, title: str, round_index: int) -> None:
    """Draw the trials of the first (0) or last (-1) round, with a ring around the selected rate."""
    trial_steps = sorted({trial.steps for entry in results for trial in entry.trials})[round_index]
    visible_losses = []
    for index, entry in enumerate(results):
        losses = _get_finite_trial_losses(entry, trial_steps)
        line_style = style.get_marked_style(index)
        axes.plot(list(losses), list(losses.values()), **line_style)
        selected_lr = entry.spec.values.get("lr")
        if selected_lr in losses:
            axes.plot(
                selected_lr,
                losses[selected_lr],
                "o",
                color=line_style["color"],
                markersize=11,
                fillstyle="none",
            )
            # Rates that are far worse than not training would compress the region around the optimum.
            initial_loss = max(entry.runs[0].curve[0].validation_loss, losses[selected_lr])
            visible_losses += [loss for loss in losses.values() if loss <= initial_loss]
    axes.set(title=f"{title}: {trial_steps:,} steps per trial", xlabel="learning rate (ring: selected)")
    if any(len(line.get_xydata()) for line in axes.lines):  # type: ignore[arg-type]
        axes.set_xscale("log")
    _set_loss_limits(axes, visible_losses)


def _get_finite_trial_losses(entry: Entry, trial_steps: int) -> dict[float, float]:
    trials = [trial for trial in sorted(entry.trials) if trial.steps == trial_steps]
    return {trial.lr: trial.validation_loss for trial in trials if math.isfinite(trial.validation_loss)}


def _set_loss_limits(axes: Axes, losses: Sequence[float]) -> None:
    """Fit the y axis to `losses`. Other values, such as those of a diverged run, leave through the top."""
    finite_losses = list(filter(math.isfinite, losses))
    low = min(finite_losses, default=0)
    high = max(finite_losses, default=0)
    if low > 0 and high > 4 * low:
        axes.set(yscale="log", ylim=(low / 1.15, high * 1.15))
        if high < 1000 * low:  # label 1, 2 and 5 times each power of ten, in plain decimals
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
    elif high > low:
        margin = (high - low) / 20
        axes.set_ylim(low - margin, high + margin)
