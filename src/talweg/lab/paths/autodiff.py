"""Evaluate formulas in postfix form, and differentiate them with PyTorch's autograd."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

type FloatArray = NDArray[np.float64]


class Operation(NamedTuple):
    """A function of `arity` tensors."""

    function: Callable[..., Any]
    arity: int = 1


ADD = Operation(operator.add, 2)
SUBTRACT = Operation(operator.sub, 2)
MULTIPLY = Operation(operator.mul, 2)
DIVIDE = Operation(operator.truediv, 2)
POWER = Operation(operator.pow, 2)
NEGATE = Operation(operator.neg)

_TENSOR_METHODS = "sqrt exp log log2 log10 sin cos tan asin acos atan sinh cosh tanh abs square"
_ALIASES = {
    "ln": "log",
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
    "minimum": "min",
    "maximum": "max",
    "power": "pow",
}
FUNCTIONS = {name: Operation(operator.methodcaller(name)) for name in _TENSOR_METHODS.split()} | {
    "cbrt": Operation(lambda a: a.sign() * a.abs() ** (1 / 3)),
    # At a tie the gradient goes to the first argument. torch.minimum would split it.
    "min": Operation(lambda a, b: a.where((a <= b) | a.isnan(), b), 2),
    "max": Operation(lambda a, b: a.where((a >= b) | a.isnan(), b), 2),
    "pow": POWER,
}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}

type Instruction = float | str | Operation
"""A constant, a variable's name, or an operation on the top of the stack."""


@dataclass(frozen=True)
class Formula:
    """A function of named variables. It is NaN outside its domain.

    Points have the shape (..., len(variables)).
    """

    variables: tuple[str, ...]
    postfix: tuple[Instruction, ...]

    def __call__(self, points: ArrayLike) -> FloatArray:
        values, _ = self._evaluate(points, requires_grad=False)
        return np.asarray(values.numpy())

    def evaluate_with_gradient(self, points: ArrayLike) -> tuple[FloatArray, FloatArray]:
        """Return the values at `points`, and the gradients in the shape of `points`."""
        values, inputs = self._evaluate(points, requires_grad=True)
        values.sum().backward()
        return values.detach().numpy(), inputs.grad.numpy()

    def _evaluate(self, points: ArrayLike, requires_grad: bool) -> tuple[Any, Any]:
        """Return the output tensor and the input tensor."""
        import torch  # imported late, so that `talweg paths --help` is fast and runs without it

        inputs = torch.from_numpy(np.array(points, np.float64)).requires_grad_(requires_grad)
        variables = dict(zip(self.variables, inputs.unbind(-1)))
        stack: list[torch.Tensor] = []
        for instruction in self.postfix:
            if isinstance(instruction, Operation):
                stack[-instruction.arity :] = [instruction.function(*stack[-instruction.arity :])]
            elif isinstance(instruction, str):
                stack.append(variables[instruction])
            else:
                stack.append(inputs.new_full((), instruction))
        return stack.pop(), inputs
