"""The collaborators that the parts of a plan share."""

from typing import NamedTuple

from talweg.backends.interface import RuntimeInputs
from talweg.engine.array_adapter import ArrayAdapter
from talweg.engine.entries import ParameterAnalyzer
from talweg.engine.state import StateManager


class PlanContext(NamedTuple):
    """Valid while the weights and the static options stay the same."""

    adapter: ArrayAdapter
    analyzer: ParameterAnalyzer
    state_manager: StateManager
    inputs: RuntimeInputs
    is_differentiable: bool
