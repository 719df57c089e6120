"""The result of `plan()`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_MAX_LISTED_NAMES = 4


class BackendAssignment(NamedTuple):
    """The backend that updates one parameter of `size` elements, and why."""

    name: str
    size: int
    backend: str
    reason: str


class Route(NamedTuple):
    """The rule that updates one parameter of `size` elements, and why."""

    name: str
    size: int
    rule: str
    reason: str


class PlanReport(str):
    """Which tensors run on which backend, and why: as text, and as attributes.

    Attributes:
        placements: One `BackendAssignment` per parameter.
        backends: The backends in use.
        builds: How many times the plan has been built. It stops rising once training is steady.
        routes: One `Route` per parameter if the optimizer has two rules, as Muon has. Otherwise empty.
    """

    placements: tuple[BackendAssignment, ...]
    backends: frozenset[str]
    builds: int
    routes: tuple[Route, ...]

    @classmethod
    def from_assignments(
        cls, assignments: Sequence[BackendAssignment], build_count: int, routes: Sequence[Route] = ()
    ) -> "PlanReport":
        groups = defaultdict(list)
        for name, size, target, reason in (*routes, *assignments):
            groups[target, reason].append((name, size))
        report = cls("\n".join(_format_group(*key, members) for key, members in groups.items()))
        report.placements = tuple(assignments)
        report.backends = frozenset(assignment.backend for assignment in assignments)
        report.routes = tuple(routes)
        report.builds = build_count
        return report

    def __repr__(self) -> str:
        return str(self)


def _format_group(target: str, reason: str, members: list[tuple[str, int]]) -> str:
    names = ", ".join(name for name, _ in members[:_MAX_LISTED_NAMES])
    if len(members) > _MAX_LISTED_NAMES:
        names += f" and {len(members) - _MAX_LISTED_NAMES} more"
    tensor_count = "1 tensor" if len(members) == 1 else f"{len(members)} tensors"
    element_count = sum(size for _, size in members)
    return f"{target}: {tensor_count}, {element_count:,} elements ({reason})\n    {names}"
