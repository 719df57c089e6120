"""Draw the two panels of `talweg paths` on matplotlib axes: the surface, and the loss curves."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from matplotlib import patheffects
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from talweg.lab import style
from talweg.lab.paths.autodiff import FloatArray
from talweg.lab.paths.surfaces import Surface
from talweg.lab.paths.trajectories import Trajectory

type FrameUpdater = Callable[[int], Sequence[Artist]]
"""Shows a trajectory up to the given step, and returns the artists that it changed."""

UNDEFINED_COLOR = "#FBF3DC"
_MAX_STEPS_WITH_ARROWS = 30
_ASPECT_RATIO = np.array([4, 3])


def truncate_text(text: str, max_length: int = 80) -> str:
    """Collapse whitespace in `text`, and cut it after `max_length` characters."""
    text = " ".join(text.split())
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def format_signature(surface: Surface) -> str:
    """Return a string such as "f(x, y)"."""
    return f"f({', '.join(surface.formula.variables)})"


def format_label(trajectory: Trajectory) -> str:
    """Return the legend entry of `trajectory`."""
    label = truncate_text(trajectory.spec.label)
    if trajectory.termination_reason:
        label += f" ({trajectory.termination_reason})"
    return style.escape_mathtext(label)


def draw_trajectories(axes: Axes, surface: Surface, trajectories: Sequence[Trajectory]) -> list[FrameUpdater]:
    """Draw `trajectories` on the contours of `surface`, or on its graph if it has one variable."""
    limits = _compute_limits(surface, trajectories)
    variables = surface.formula.variables
    is_univariate = len(variables) == 1
    if is_univariate:
        _draw_graph(axes, surface, limits, trajectories)
    else:
        _draw_contours(axes, surface, limits)
    y_label = format_signature(surface) if is_univariate else variables[1]
    axes.set(xlim=limits[0], xlabel=variables[0], ylabel=y_label)
    axes.autoscale(False)

    def to_plot_coordinates(points: FloatArray) -> FloatArray:
        return np.column_stack([points, surface.formula(points)]) if is_univariate else points

    updaters = []
    for index, trajectory in enumerate(trajectories):
        vertices = to_plot_coordinates(trajectory.points)
        updaters.append(_draw_polyline(axes, vertices, index, surface.steps, format_label(trajectory)))
        if is_univariate and surface.steps <= _MAX_STEPS_WITH_ARROWS:
            updaters.append(_draw_arrows(axes, vertices, index))
    (start,) = to_plot_coordinates(np.array([surface.start]))
    axes.plot(*start, "o", color="black", markerfacecolor="white", markersize=8, zorder=5)
    outline = [patheffects.withStroke(linewidth=3, foreground="white")]
    axes.annotate(
        "start", start, (0, 9), textcoords="offset points", ha="center", path_effects=outline, zorder=6
    )
    if surface.minima and not is_univariate:
        axes.plot(*np.transpose(surface.minima), "k+", markersize=20, markeredgewidth=1.2, zorder=1.9)
    return updaters


def draw_losses(axes: Axes, surface: Surface, trajectories: Sequence[Trajectory]) -> list[FrameUpdater]:
    """Draw the loss of each trajectory against the step."""
    _set_loss_limits(axes, trajectories)
    axes.set(xlim=(0, surface.steps * 1.03), xlabel="step", ylabel=f"loss, {format_signature(surface)}")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    updaters = []
    for index, trajectory in enumerate(trajectories):
        vertices = np.column_stack([np.arange(len(trajectory.losses)), trajectory.losses])
        updaters.append(_draw_polyline(axes, vertices, index, surface.steps, format_label(trajectory)))
    return updaters


def _set_loss_limits(axes: Axes, trajectories: Sequence[Trajectory]) -> None:
    """Fit the y axis to the complete trajectories, or to the first steps if all ended early."""
    complete_curves = [trajectory.losses for trajectory in trajectories if not trajectory.termination_reason]
    losses = np.concatenate(complete_curves or [trajectory.losses[:20] for trajectory in trajectories])
    initial_loss = float(trajectories[0].losses[0])
    low, high = float(losses.min()), float(losses.max())
    if 0 <= low < initial_loss / 100:
        # The lower limit follows the last two steps, so that one loss near zero does not stretch the axis.
        final_loss = min(trajectory.losses[-2:].max() for trajectory in trajectories)
        low = max(low, final_loss / 1e3, initial_loss * 1e-10)
        axes.set(yscale="log", ylim=(low / 2, min(high, initial_loss * 1e3) * 2))
    elif high - low > 1e-12 * abs(high):
        if low < initial_loss:
            high = min(high, initial_loss + 3 * (initial_loss - low))
        axes.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))


def _draw_polyline(axes: Axes, vertices: FloatArray, index: int, step_count: int, label: str) -> FrameUpdater:
    """Draw a line with markers at equal step intervals, and a large marker at its end."""
    line_style = style.get_marked_style(index)
    (line,) = axes.plot([], [], **line_style, markevery=math.ceil(step_count / 20), label=label)
    line_style["markersize"] = max(11 - 1.2 * index, 6)  # decreasing, so that coincident markers stay visible
    (end_marker,) = axes.plot([], [], **line_style, markeredgecolor="white", zorder=4)

    def show_step(step: int) -> list[Artist]:
        visible_vertices = vertices[: step + 1]
        line.set_data(*visible_vertices.T)
        end_marker.set_data(*visible_vertices[-1:].T)
        return [line, end_marker]

    show_step(step_count)
    axes.update_datalim(vertices[:1])
    axes.autoscale_view()
    return show_step


def _draw_arrows(axes: Axes, vertices: FloatArray, index: int) -> FrameUpdater:
    """Draw an arrowhead on each step that spans more than 4% of an axis."""
    low, high = np.transpose([axes.get_xlim(), axes.get_ylim()])
    color = style.get_line_style(index)["color"]
    arrow_style = {"arrowstyle": "-|>", "color": color, "mutation_scale": 15, "shrinkA": 0, "shrinkB": 0}
    arrows = {}
    for step, (start, end) in enumerate(pairwise(vertices), 1):
        delta = end - start
        if np.abs(delta / (high - low)).max() > 0.04:
            arrows[step] = axes.annotate(
                "", start + 0.65 * delta, start + 0.64 * delta, arrowprops=arrow_style
            )

    def show_step(step: int) -> list[Artist]:
        for arrow_step, arrow in arrows.items():
            arrow.set_visible(arrow_step <= step)
        return list(arrows.values())

    return show_step


def _compute_limits(surface: Surface, trajectories: Sequence[Trajectory]) -> FloatArray:
    """Return the (low, high) axis limits of each variable."""
    if surface.view:
        return np.array(surface.view, np.float64)
    start = np.array(surface.start)
    descents = [trajectory for trajectory in trajectories if trajectory.has_descended]
    best_point = min(descents, key=lambda trajectory: trajectory.losses[-1]).points[-1] if descents else start
    # Extrapolate past the best final point, so that the minimum is not in a corner.
    extrapolated_point = best_point + 0.4 * (best_point - start)
    points = np.vstack([start, extrapolated_point, *(trajectory.points for trajectory in descents)])
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    half_extent = 0.6 * np.ptp(points, axis=0)
    if half_extent.max() <= 1e-9 * np.abs(start).max():
        half_extent[:] = 2 * max(1, *np.abs(start))
    if len(start) == 2:  # equal scales, so that gradients are perpendicular to contours
        half_extent = _ASPECT_RATIO * (half_extent / _ASPECT_RATIO).max()
    else:
        half_extent *= 1.5
    return np.column_stack([center - half_extent, center + half_extent])


def _draw_graph(axes: Axes, surface: Surface, limits: FloatArray, trajectories: Sequence[Trajectory]) -> None:
    x = np.linspace(limits[0, 0], limits[0, 1], 800)
    axes.plot(x, surface.formula(x[:, None]), color="0.6", linewidth=2.5, zorder=1)
    axes.spines[["top", "right"]].set_visible(False)
    # Clip the y axis around the visited losses, which a pole or a steep region would otherwise flatten.
    curves = [trajectory.losses for trajectory in trajectories if trajectory.has_descended]
    losses = np.concatenate(curves or [np.zeros(1)])
    margin = 0.8 * np.ptp(losses)
    if margin and not surface.view:
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, losses.min() - margin), min(top, losses.max() + margin))


def _draw_contours(axes: Axes, surface: Surface, limits: FloatArray) -> None:
    x, y = (np.linspace(low, high, 300) for low, high in limits)
    values = np.ma.masked_invalid(surface.formula(np.stack(np.meshgrid(x, y), axis=-1)))
    axes.set(ylim=limits[1], facecolor=UNDEFINED_COLOR)
    if values.count() == 0 or values.min() == values.max():
        return
    # Quantiles suit any growth rate. Squared fractions give evenly spaced contours for a quadratic.
    levels = np.quantile(values.compressed(), np.linspace(0, 1, 15)[1:-1] ** 2)
    # Round the levels to the fewest digits that distinguish them.
    magnitude_to_range = np.abs(levels).max() / (np.ptp(levels) or np.inf)
    digit_count = 1 + int(np.log10(max(magnitude_to_range, 1)))
    levels = np.unique([float(f"{level:.{digit_count}e}") for level in levels])
    grays = [str(gray) for gray in np.linspace(1, 0.85, len(levels) + 1)]
    axes.contourf(x, y, values, [-np.inf, *levels, np.inf], colors=grays, zorder=0)
    contours = axes.contour(x, y, values, levels, colors="0.62", linewidths=0.5, linestyles="-", zorder=1)
    label_format = f"%.{max(digit_count + 1, 5)}g"
    for label in axes.clabel(contours, levels[1::2], fmt=label_format, fontsize=7, colors="0.3"):
        label.set_zorder(1)
