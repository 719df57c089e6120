"""The training loop. A run's seed determines its initial weights, its batches and all other randomness."""

import copy
import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from talweg.lab.comparison.code_snippets import OptimizerAndScheduler
from talweg.lab.comparison.datasets import Samples
from talweg.lab.comparison.metrics import classify_batch, compute_accuracy, run_forward
from talweg.lab.comparison.problem import Problem
from talweg.lab.errors import InputError, check_positive_integer

MAX_CURVE_SAMPLE_COUNT = 2048
"""The most samples of each split on which a point of a loss curve is evaluated."""
MIN_CURVE_SAMPLE_COUNT = 256
_MAX_STABLE_WEIGHT = 1e6


class Score(NamedTuple):
    loss: float
    accuracy: float | None  # None unless the targets are classes


class CurvePoint(NamedTuple):
    step: int
    epoch: float
    seconds: float  # of training, without evaluations
    loss: float  # on training data
    validation_loss: float


@dataclass
class Run:
    """A loss curve, and the final scores by split. A run that diverged has no scores."""

    seed: int
    curve: list[CurvePoint] = field(default_factory=list)
    scores: dict[str, Score] = field(default_factory=dict)
    state_bytes: int = 0

    @property
    def has_diverged(self) -> bool:
        return not self.scores


class Trainer:
    """Trains copies of a problem's model.

    Attributes:
        splits: The samples of "train", "validation" and, if the problem has them, "test".
        step_count: The length of a full run.
    """

    def __init__(self, problem: Problem, device: Any = "cpu") -> None:
        if isinstance(problem.loss, type):
            name = problem.loss.__name__
            raise InputError(f"the problem's loss is the class {name}; pass an instance, as in {name}()")
        self.problem = problem
        self.device = _resolve_device(device)
        self.splits = _make_splits(problem)
        train = self.splits["train"]
        batch_size = len(train) if problem.batch_size == "full" else problem.batch_size
        self.batch_size = min(len(train), check_positive_integer("batch_size", batch_size))
        self._steps_per_epoch = len(train.get_batch_sizes(self.batch_size))
        if problem.steps is None:
            self.step_count = check_positive_integer("epochs", problem.epochs) * self._steps_per_epoch
        else:
            self.step_count = check_positive_integer("steps", problem.steps)
        self._curve_validation, _ = self.splits["validation"].split_randomly(MAX_CURVE_SAMPLE_COUNT)
        self._curve_train, _ = train.split_randomly(max(MIN_CURVE_SAMPLE_COUNT, len(self._curve_validation)))
        self._initial_models: dict[int, nn.Module] = {}

    def create_model(self, seed: int) -> nn.Module:
        """Return a copy of the initial model of `seed`. Copies are equal even for an unseeded factory."""
        if seed not in self._initial_models:
            factory = self.problem.model
            with _seed_generators(seed):
                model = factory if isinstance(factory, nn.Module) else factory()
            if not isinstance(model, nn.Module):
                raise InputError(
                    f"the problem's model() must return a torch.nn.Module, got {type(model).__name__}"
                )
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise InputError("the problem's model has no parameters to train")
            self._initial_models = {seed: model}
        return copy.deepcopy(self._initial_models[seed]).to(self.device).train()

    def run_smoke_test(self) -> nn.Module:
        """Run one batch of each split to find errors early, and return the model with its gradients."""
        model = self.create_model(0)
        with _seed_generators(0):
            for samples in self.splits.values():
                self._evaluate_model(model, samples.split_randomly(self.batch_size)[0], with_accuracy=True)
            batch = next(self.splits["train"].iter_batches(self.batch_size, self.device))
            loss = run_forward(model, self.problem.loss, batch).loss
            if not loss.isfinite():
                raise InputError(f"the loss is {loss.item()} before any step; check the data for NaN")
            loss.backward()
        return model

    def train_model(
        self,
        create_optimizer: Callable[[nn.Module], OptimizerAndScheduler],
        seed: int,
        step_count: int,
        *,
        scored_splits: Iterable[str],
        point_count: int | None = None,
        on_progress: Callable[[int], None] = lambda step_count: None,
    ) -> Run:
        """Train a new model for `step_count` steps, and score it.

        Args:
            create_optimizer: Returns the optimizer and the optional scheduler for a model.
            seed: The seed of the run.
            step_count: The number of optimizer steps.
            scored_splits: The splits to evaluate after the last step.
            point_count: The number of curve points after the initial one. By default there are 10 to 50.
            on_progress: Called with the number of steps taken since its last call.
        """
        run = Run(seed)
        model = self.create_model(seed)
        optimizer, scheduler = create_optimizer(model)
        use_eval_weights = getattr(optimizer, "eval_weights", nullcontext)
        generator = torch.Generator().manual_seed(seed)
        epochs = (
            self.splits["train"].iter_batches(self.batch_size, self.device, generator)
            for _ in itertools.count()
        )
        batches = itertools.chain.from_iterable(epochs)
        completed_steps = 0
        seconds = 0.0
        with _seed_generators(seed), _ignore_errors_from_divergence(model):
            for step in self._choose_curve_steps(step_count, point_count):
                start_time = get_synchronized_time(self.device)
                for batch in itertools.islice(batches, step - completed_steps):
                    optimizer.zero_grad()
                    run_forward(model, self.problem.loss, batch).loss.backward()
                    optimizer.step()
                    if scheduler is not None:
                        scheduler.step()
                seconds += get_synchronized_time(self.device) - start_time
                on_progress(step - completed_steps)
                completed_steps = step
                with use_eval_weights():
                    train_loss = self._evaluate_model(model, self._curve_train).loss
                    validation_loss = self._evaluate_model(model, self._curve_validation).loss
                run.curve.append(
                    CurvePoint(step, step / self._steps_per_epoch, seconds, train_loss, validation_loss)
                )
                if not math.isfinite(train_loss):
                    break
            if not _has_diverged([point.loss for point in run.curve]):
                with use_eval_weights():
                    run.scores = self._score_splits(model, scored_splits, step_count)
        on_progress(step_count - completed_steps)
        run.state_bytes = _count_state_bytes(optimizer)
        return run

    def _choose_curve_steps(self, step_count: int, point_count: int | None) -> list[int]:
        if point_count is None:  # evaluate about as many samples as are trained on
            samples_per_point = len(self._curve_train) + len(self._curve_validation)
            point_count = min(max(step_count * self.batch_size // samples_per_point, 10), 50)
        point_count = min(point_count, step_count)
        return [round(step_count * index / point_count) for index in range(point_count + 1)]

    def _score_splits(self, model: nn.Module, names: Iterable[str], step_count: int) -> dict[str, Score]:
        """Return the scores by split, or no scores if a loss is not finite."""
        splits = dict(self.splits)
        if step_count < self._steps_per_epoch:  # evaluating all training data could take longer than the run
            splits["train"] = self._curve_train
        scores = {name: self._evaluate_model(model, splits[name], with_accuracy=True) for name in names}
        return scores if all(math.isfinite(score.loss) for score in scores.values()) else {}

    @torch.no_grad()
    def _evaluate_model(self, model: nn.Module, samples: Samples, with_accuracy: bool = False) -> Score:
        total_loss = 0.0
        classifications = []
        model.eval()
        batch_sizes = samples.get_batch_sizes(self.batch_size)
        for batch_size, batch in zip(batch_sizes, samples.iter_batches(self.batch_size, self.device)):
            result = run_forward(model, self.problem.loss, batch)
            total_loss += result.loss.item() * batch_size
            if with_accuracy:
                classifications.append(classify_batch(result))
        model.train()
        return Score(total_loss / len(samples), compute_accuracy(classifications))


def get_synchronized_time(device: torch.device) -> float:
    """Wait for the queued work of `device`, and return the time in seconds."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _make_splits(problem: Problem) -> dict[str, Samples]:
    train = Samples(problem.train, "train", problem.collate)
    if problem.validation is not None:
        validation = Samples(problem.validation, "validation", problem.collate)
    elif len(train) < 2:
        raise InputError("the problem needs validation data, or at least 2 training samples to split; got 1")
    else:
        validation, train = train.split_randomly(math.ceil(len(train) / 10))
    splits = {"train": train, "validation": validation}
    if problem.test is not None:
        splits["test"] = Samples(problem.test, "test", problem.collate)
    return splits


def _resolve_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each device type raises a different exception
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise InputError(f"cannot use the device {name!r}: {reason}") from None
    return device


def _count_state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Return the size of the optimizer's state, without per-tensor scalars."""
    buffers = [buffer for state in optimizer.state.values() for buffer in state.values()]
    return sum(buffer.nbytes for buffer in buffers if isinstance(buffer, Tensor) and buffer.ndim > 0)


def _has_diverged(losses: list[float]) -> bool:
    """Return whether the last loss is not finite, or is above the first after the loss has doubled.

    The second test detects a network whose units have died, which keeps a finite loss.
    """
    has_doubled = max(losses) - losses[0] > abs(losses[0])
    return not math.isfinite(losses[-1]) or (has_doubled and losses[-1] > losses[0])


@contextmanager
def _ignore_errors_from_divergence(model: nn.Module) -> Iterator[None]:
    """Suppress an error if the weights have exploded. Some losses, such as BCELoss, raise on NaN."""
    try:
        yield
    except (RuntimeError, ValueError, AssertionError):
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if all(weight.abs().lt(_MAX_STABLE_WEIGHT).all() for weight in weights):
            raise


@contextmanager
def _seed_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and restore their states on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.accelerator.device_count())):
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
