"""The NumPy examples."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu


def run_example(name, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / name, run_name="__main__")
    return capsys.readouterr().out.splitlines()


def test_digits_example_is_more_accurate_with_smaller_batches(capsys):
    pytest.importorskip("sklearn")
    rows = [line.split() for line in run_example("digits.py", capsys)[1:]]
    assert [int(row[1]) for row in rows] == [5, 5 * 29, 5 * 1437]
    full_batch_accuracy, *other_accuracies = (float(row[3].rstrip("%")) for row in rows)
    assert 70 < full_batch_accuracy < 92 < min(other_accuracies)


def test_online_example_tracks_both_slopes(capsys):
    lines = run_example("online.py", capsys)
    assert lines[1] == "step  500: slopes +2.0 -1.0"
    assert lines[3] == "step 1000: slopes -3.0 +0.5"
