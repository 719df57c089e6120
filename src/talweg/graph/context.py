"""What a rule may ask about its parameter while it is being traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from talweg.graph.errors import AxisError, RuleError

GLOBAL_INPUT_COUNT = 64
"""The limit on the values that all parameters share: global sums and `Global` state."""
GRADIENT_NORM_INDEX = 0
"""The global input that receives the squared gradient norm for clipping and skipping."""


@dataclass
class TraceContext:
    """The static facts of one trace.

    Attributes:
        ndim: The number of dimensions that the rule sees.
        next_global_index: The global input that the next `global_sum` receives.
        flatten: Whether the traced rule was defined with `flatten=True`.
        uses_ndim: Whether the trace has depended on `ndim`. If not, it holds for every parameter.
    """

    ndim: int
    next_global_index: int
    flatten: bool = False
    uses_ndim: bool = False

    def read_ndim(self, minimum: int = 0) -> int:
        """Return `ndim` and record the dependency. Raise `AxisError` if it is below `minimum`."""
        self.uses_ndim = True
        if self.ndim < minimum:
            raise AxisError(f"this needs x.ndim >= {minimum}, got {self.ndim}; branch on x.ndim")
        return self.ndim

    def allocate_global_index(self) -> int:
        if self.next_global_index >= GLOBAL_INPUT_COUNT:
            raise RuleError(f"a rule may have at most {GLOBAL_INPUT_COUNT - 1} global sums and Global states")
        self.next_global_index += 1
        return self.next_global_index - 1


_current_context: ContextVar[TraceContext] = ContextVar("trace_context")


@contextmanager
def use_context(context: TraceContext) -> Iterator[None]:
    token = _current_context.set(context)
    try:
        yield
    finally:
        _current_context.reset(token)


def get_context() -> TraceContext:
    try:
        return _current_context.get()
    except LookupError:
        raise RuleError("shapes and reductions are available only inside a rule") from None
