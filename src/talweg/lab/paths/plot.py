"""The figure of `talweg paths`: trajectories beside their loss curves, as an image or an animation."""

import functools
import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from talweg.lab import style
from talweg.lab.paths import panels
from talweg.lab.paths.surfaces import Surface
from talweg.lab.paths.trajectories import Trajectory

MAX_FRAME_COUNT = 61
_LEGEND_CHARACTER_COUNT = 130
_MAX_LEGEND_COLUMNS = 5


class TrajectoryPlot:
    """A figure of trajectories on one surface."""

    def __init__(self, surface: Surface, trajectories: Sequence[Trajectory], note: str = "") -> None:
        labels = [panels.format_label(trajectory) for trajectory in trajectories]
        max_column_count = min(_LEGEND_CHARACTER_COUNT // (max(map(len, labels)) + 8), _MAX_LEGEND_COLUMNS)
        row_count = math.ceil(len(labels) / max_column_count)
        self.figure = Figure(figsize=(10, 4.9 + 0.22 * row_count), layout="constrained")
        self._canvas: Any = FigureCanvasAgg(self.figure)
        self._step_count = surface.steps
        surface_axes, loss_axes = self.figure.subplots(1, 2, width_ratios=(4, 3))
        self._updaters = panels.draw_trajectories(surface_axes, surface, trajectories)
        self._updaters += panels.draw_losses(loss_axes, surface, trajectories)

        self.figure.suptitle(style.escape_mathtext(_format_title(surface)))
        loss_axes.set_title(note, loc="right", fontsize="small")
        self.figure.legend(
            handles=[
                Line2D([], [], **style.get_marked_style(i), label=text) for i, text in enumerate(labels)
            ],
            loc="outside lower center",
            ncols=math.ceil(len(labels) / row_count),
            frameon=False,
            handlelength=3,
        )

    def encode_image(self, image_format: str) -> bytes:
        """Return the figure as a "png", "svg" or animated "gif" file."""
        buffer = io.BytesIO()
        if image_format == "gif":
            first_frame, *frames = self._render_frames()
            durations_ms = [max(80, 3000 // len(frames))] * len(frames) + [2000]
            first_frame.save(
                buffer, "GIF", save_all=True, append_images=frames, duration=durations_ms, loop=0
            )
        else:
            self.figure.savefig(buffer, format=image_format, dpi=130)
        return buffer.getvalue()

    def _show_step(self, step: int) -> list[Artist]:
        return [artist for update in self._updaters for artist in update(step)]

    def _render_frames(self) -> list[Image.Image]:
        """Render the background once, and blit each frame's trajectories onto it."""
        self._show_step(-1)
        self._canvas.draw()
        background = self._canvas.copy_from_bbox(self.figure.bbox)
        frames = []
        for step in np.unique(np.linspace(0, self._step_count, MAX_FRAME_COUNT).round()):
            self._canvas.restore_region(background)
            for artist in sorted(self._show_step(int(step)), key=Artist.get_zorder):
                self.figure.draw_artist(artist)
            frames.append(quantize_colors(Image.fromarray(np.asarray(self._canvas.buffer_rgba()))))
        return frames


def _format_title(surface: Surface) -> str:
    body = re.split("[=:]", surface.text)[-1]
    equation = panels.truncate_text(f"{panels.format_signature(surface)} = {body}")
    return f"{surface.name.capitalize()}:  {equation}" if surface.name else equation


def quantize_colors(image: Image.Image) -> Image.Image:
    """Convert `image` to a fixed palette of at most 256 colors."""
    return image.convert("RGB").quantize(palette=_make_palette(), dither=Image.Dither.NONE)


@functools.cache
def _make_palette() -> Image.Image:
    """Return grays, and tints of the line colors. An adaptive palette would tint the gray contours."""
    grays = [[level] * 3 for level in [*range(0, 252, 4), 255]]
    line_colors = 255 * to_rgba_array(style.COLORS)[:, :3]
    tints = [255 - opacity * (255 - line_colors) for opacity in np.linspace(0.15, 1, 15)]
    undefined_color = 255 * to_rgba_array(panels.UNDEFINED_COLOR)[:, :3]
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.vstack([grays, *tints, undefined_color]).astype(np.uint8).tobytes())
    return palette
