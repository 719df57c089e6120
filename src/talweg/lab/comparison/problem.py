"""The description of a training problem."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from talweg.lab.errors import InputError

_PROBLEM_EXAMPLE = """
For other data, define a Problem in a file such as work.py, and run `talweg compare work.py:problem`:

    import torch
    from talweg.lab import Problem

    inputs, labels = torch.randn(1000, 20), torch.randint(3, (1000,))  # load your data here
    problem = Problem(
        model=lambda: torch.nn.Linear(20, 3),
        train=(inputs, labels),
        loss=torch.nn.functional.cross_entropy,
    )"""


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, its data and its loss.

    Data is a tuple `(*inputs, targets)` of tensors or arrays, a dict of them with the targets under "labels",
    or a map-style Dataset of such tuples or dicts. A dict is passed to the model as keyword arguments.

    Attributes:
        model: Returns a new model. It is called once per seed, and each rule trains a copy.
        train: The training data.
        loss: Returns the mean loss of a batch from the model's output and the targets. If it is None, the
            model receives the targets too, and returns the loss or an output with a `loss`.
        validation: The data that selects learning rates and the best rule. Defaults to a tenth of `train`.
        test: Data that is reported on, and never used for selection.
        collate: Builds a batch from a list of a Dataset's samples, like a DataLoader's `collate_fn`.
        epochs: The default number of passes over `train`.
        steps: The default number of steps. It takes precedence over `epochs`.
        batch_size: The default number of samples per step.
        rules: The default rules, in the syntax of `--rule`.
        name: The title of the table and the plot.
    """

    model: Callable[[], nn.Module]
    train: Any = field(repr=False)
    loss: Callable[[Any, Any], Tensor] | None = None
    _: KW_ONLY
    validation: Any = field(default=None, repr=False)
    test: Any = field(default=None, repr=False)
    collate: Callable[[list[Any]], Any] | None = None
    epochs: int = 5
    steps: int | None = None
    batch_size: int | Literal["full"] = 64
    rules: Sequence[str] | None = None
    name: str = ""


def make_data_path_error(reason: str) -> InputError:
    """Return the error for a path that a built-in problem cannot load, with an example of a `Problem`."""
    error = InputError(
        f"{reason}. --data accepts a directory of MNIST-format files (train-images-idx3-ubyte and so on), "
        "or a text file in `talweg compare text --data FILE`."
    )
    error.add_note(_PROBLEM_EXAMPLE)
    return error
