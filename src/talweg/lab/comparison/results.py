"""The results of a comparison, and the statistics that select its best rule."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from talweg.lab.comparison.training import Run
from talweg.lab.comparison.tuning import Trial
from talweg.lab.optimizer_spec import OptimizerSpec

SPLITS = ("train", "validation", "test")


class MeanStd(NamedTuple):
    """A mean over seeds, and the sample standard deviation if there are several."""

    mean: float
    std: float | None

    @classmethod
    def from_values(cls, values: Sequence[float | None]) -> "MeanStd | None":
        """Return the statistics of `values`, or None if it is empty or contains None."""
        numbers = [value for value in values if value is not None]
        if not numbers or len(numbers) < len(values):
            return None
        return cls(statistics.fmean(numbers), statistics.stdev(numbers) if len(numbers) > 1 else None)


@dataclass
class Entry:
    """The results of one optimizer. Its statistics are over the runs that did not diverge.

    Attributes:
        code: The script that creates the optimizer and its scheduler.
    """

    spec: OptimizerSpec
    code: str
    step_us: float
    torch_step_us: float | None
    trials: list[Trial]
    runs: list[Run] = field(default_factory=list)

    @property
    def finite_runs(self) -> list[Run]:
        return [run for run in self.runs if not run.has_diverged]

    @property
    def diverged_count(self) -> int:
        return len(self.runs) - len(self.finite_runs)

    @property
    def state_bytes(self) -> int:
        return max(run.state_bytes for run in self.runs)

    def get_loss(self, split: str) -> MeanStd | None:
        return MeanStd.from_values(
            [run.scores[split].loss for run in self.finite_runs if split in run.scores]
        )

    def get_accuracy(self, split: str) -> MeanStd | None:
        return MeanStd.from_values(
            [run.scores[split].accuracy for run in self.finite_runs if split in run.scores]
        )

    def get_seconds_to_loss(self, loss: float | None) -> MeanStd | None:
        """Return the training time to a validation loss of `loss`, or None unless every run reached it."""
        if loss is None:
            return None
        times = [
            min((point.seconds for point in run.curve if point.validation_loss <= loss), default=None)
            for run in self.finite_runs
        ]
        return MeanStd.from_values(times)


@dataclass
class Results:
    """The finished runs of a comparison.

    Attributes:
        entries: One for each optimizer that has finished a run, in the order given.
        interrupted: Whether Ctrl-C prevented some runs.
    """

    title: str
    target_loss: float | None = None
    entries: list[Entry] = field(default_factory=list)
    interrupted: bool = False

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    @property
    def common_loss(self) -> float | None:
        """The validation loss that runs are timed to: `target_loss`, or else the lowest that all rules reach.

        A rule with less than 90% of the best rule's improvement is ignored, because its loss would be
        trivial for the others.
        """
        run_lists = [entry.finite_runs for entry in self if entry.finite_runs]
        if self.target_loss is not None or not run_lists:
            return self.target_loss
        reached_losses = [
            max(min(point.validation_loss for point in run.curve) for run in runs) for runs in run_lists
        ]
        initial_loss = max(run.curve[0].validation_loss for run in run_lists[0])
        threshold = min(reached_losses) + abs(initial_loss - min(reached_losses)) / 10
        return max(loss for loss in reached_losses if loss <= threshold)

    @property
    def best_entries(self) -> list[Entry]:
        """The entry with the lowest mean validation loss, followed by the entries that tie with it.

        Two entries tie if their means differ by at most the larger standard deviation. An entry that
        diverged on any seed is excluded.
        """
        candidates = []
        for entry in self:
            loss = entry.get_loss("validation")
            if loss is not None and entry.diverged_count == 0:
                candidates.append((loss, entry))
        if not candidates:
            return []
        candidates.sort(key=lambda candidate: candidate[0].mean)
        best_loss, _ = candidates[0]
        return [
            entry
            for loss, entry in candidates
            if loss.mean - best_loss.mean <= max(loss.std or 0, best_loss.std or 0)
        ]

    @property
    def best(self) -> Entry | None:
        """The first of `best_entries`, or None if every rule diverged."""
        return next(iter(self.best_entries), None)
