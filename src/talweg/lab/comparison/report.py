"""`Comparison`: results with their table, JSON and plot."""

import json
import math
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from talweg.lab.comparison.plot import draw_results
from talweg.lab.comparison.results import SPLITS, Entry, Results
from talweg.lab.comparison.table import format_results
from talweg.lab.comparison.training import Run
from talweg.lab.output import find_unused_path


class Comparison(Results):
    """The result of `compare`. Printing it gives the table.

    Attributes:
        interrupted: Whether Ctrl-C prevented some runs.
    """

    def __str__(self) -> str:
        return format_results(self)

    @property
    def code(self) -> str | None:
        """The script that creates the best optimizer and scheduler for `model`. None if all diverged."""
        return self.best.code if self.best else None

    def records(self) -> list[dict[str, Any]]:
        """Return the results as plain values, as `--json` prints them.

        Returns:
            One dict per rule, in the order given. A value that does not apply or is not finite is None.

            - `rule`, `hyperparameters`: The rule's name, and every hyperparameter that the runs used.
            - `train_loss`, `validation_loss`, `test_loss`: Means over the seeds that did not diverge.
            - `train_accuracy`, `validation_accuracy`, `test_accuracy`: The same, from 0 to 1.
            - `common_loss`, `seconds_to_common_loss`: The target loss, and the mean time to reach it.
            - `std`: The sample standard deviation of each of those means, by its key.
            - `step_us`, `torch_step_us`, `state_bytes`: The time of a step, that of torch.optim's fastest
              mode, and the size of the state.
            - `diverged`: Whether any seed diverged.
            - `best`, `tied`: Whether this is the best rule, and whether it is one of several that tie.
            - `code`: The script that creates this optimizer and its scheduler.
            - `trials`: The `lr`, `steps` and `validation_loss` of each tuning trial.
            - `runs`: For each seed, its scores and its `curve` of `step`, `epoch`, `seconds`, `loss` (on
              training data) and `validation_loss`. A curve has up to 50 points after its start, measured
              on fixed subsets of up to 2,048 samples.
        """
        return [_replace_nonfinite(self._make_record(entry)) for entry in self]

    def to_json(self) -> str:
        """Return `records()` as JSON."""
        return json.dumps(self.records(), indent=2, allow_nan=False)

    def figure(self) -> Figure:
        """Return the plot of validation loss against steps, time and, after tuning, learning rate."""
        return draw_results(self)

    def save(self, directory: str | PathLike[str]) -> list[Path]:
        """Write compare.json and compare.png, with a number in the names if they exist.

        Args:
            directory: The output directory. It is created if necessary.

        Returns:
            The paths of the two files.

        Raises:
            OSError: If the directory cannot be created or written to.
        """
        Path(directory).mkdir(parents=True, exist_ok=True)
        json_path = find_unused_path(Path(directory, "compare.json"), other_suffixes=[".png"])
        json_path.write_text(self.to_json() + "\n", encoding="utf-8")
        image_path = json_path.with_suffix(".png")
        self.figure().savefig(image_path, dpi=130)
        return [json_path, image_path]

    def _make_record(self, entry: Entry) -> dict[str, Any]:
        metrics = {f"{split}_loss": entry.get_loss(split) for split in SPLITS}
        metrics |= {f"{split}_accuracy": entry.get_accuracy(split) for split in SPLITS}
        metrics["seconds_to_common_loss"] = entry.get_seconds_to_loss(self.common_loss)
        return {
            "rule": entry.spec.rule.name,
            "hyperparameters": entry.spec.values,
            **{name: metric.mean if metric else None for name, metric in metrics.items()},
            "std": {name: metric.std if metric else None for name, metric in metrics.items()},
            "common_loss": self.common_loss,
            "step_us": entry.step_us,
            "torch_step_us": entry.torch_step_us,
            "state_bytes": entry.state_bytes,
            "diverged": entry.diverged_count > 0,
            "best": entry is self.best,
            "tied": len(self.best_entries) > 1 and any(entry is tied for tied in self.best_entries),
            "code": entry.code,
            "trials": [trial._asdict() for trial in entry.trials],
            "runs": [_make_run_record(run) for run in entry.runs],
        }


def _make_run_record(run: Run) -> dict[str, Any]:
    record: dict[str, Any] = {"seed": run.seed, "diverged": run.has_diverged}
    for split, score in run.scores.items():
        record |= {f"{split}_loss": score.loss, f"{split}_accuracy": score.accuracy}
    return record | {"curve": [point._asdict() for point in run.curve]}


def _replace_nonfinite(value: Any) -> Any:
    """Replace infinities and NaN, which JSON cannot represent, by None."""
    if isinstance(value, dict):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_nonfinite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
