"""Line styles that stay distinguishable with color vision deficiency and in grayscale."""

from typing import Any

# Okabe and Ito's palette without its yellow, which has low contrast on white; then five of Paul Tol's colors.
COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288", "#888888", "#117733"),
)
DASH_PATTERNS = ("-", (0, (5, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*", "<", ">", "p")


def get_line_style(index: int) -> dict[str, Any]:
    """Return matplotlib keywords for line `index`. The first 48 pairs of color and dashes are distinct."""
    cycle_count, color_index = divmod(index, len(COLORS))
    return {
        "color": COLORS[color_index],
        "linestyle": DASH_PATTERNS[(index + cycle_count) % len(DASH_PATTERNS)],
    }


def get_marked_style(index: int) -> dict[str, Any]:
    """Return `get_line_style(index)` with a marker."""
    return get_line_style(index) | {
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 4,
        "linewidth": 1.5,
    }


def escape_mathtext(text: str) -> str:
    """Escape `text` so that matplotlib draws it literally."""
    return text.replace("$", r"\$")
