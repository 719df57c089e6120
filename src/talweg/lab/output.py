"""Output paths and text tables."""

import itertools
from collections.abc import Sequence
from pathlib import Path

DEFAULT_OUTPUT_DIRECTORY = Path("talweg-results")


def find_unused_path(path: Path, other_suffixes: Sequence[str] = ()) -> Path:
    """Return the first of `name.ext`, `name-2.ext`, `name-3.ext`, ... that does not exist.

    The name must also be unused with each of `other_suffixes`.
    """
    candidate = path
    numbers = itertools.count(2)
    while any(candidate.with_suffix(suffix).exists() for suffix in (path.suffix, *other_suffixes)):
        candidate = path.with_stem(f"{path.stem}-{next(numbers)}")
    return candidate


def format_columns(rows: Sequence[Sequence[str]], align_right: bool = False) -> list[str]:
    """Return one line per row, with padded columns. `align_right` applies to all columns but the first."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows))
    pad_cell = str.rjust if align_right else str.ljust
    return ["  ".join([row[0].ljust(first_width), *map(pad_cell, row[1:], widths)]).rstrip() for row in rows]
