"""Benchmarks. Run one from the repository root, for example `python -m benchmarks.steps`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))  # so that a bare checkout needs no install
