"""Flattening and rebuilding values that are nested in lists, tuples and dicts."""

from collections.abc import Callable, Iterator
from typing import Any


class Tree:
    """The nesting structure of a value. Anything that is not a list, tuple or dict is a leaf.

    Args:
        value: The value whose structure is recorded.
        path: The path from the root to `value`.
        force_leaf: A predicate for the containers that are leaves too.

    Attributes:
        is_leaf: Whether `value` itself is a leaf.
        paths: The subscripts that lead to each leaf, such as "['dense'][0]".
    """

    def __init__(
        self, value: Any, path: str = "", force_leaf: Callable[[Any], bool] = lambda value: False
    ) -> None:
        self._path = path
        self._container_type = type(value)
        self._is_dict = isinstance(value, dict)
        self.is_leaf = not isinstance(value, list | tuple | dict) or force_leaf(value)
        self._children: dict[Any, Tree] = {}
        self.paths: list[str] = []
        if self.is_leaf:
            self.paths.append(path)
        else:
            for key, item in value.items() if self._is_dict else enumerate(value):
                child = Tree(item, f"{path}[{key!r}]", force_leaf)
                self._children[key] = child
                self.paths += child.paths
        self._has_only_leaves = all(child.is_leaf for child in self._children.values())

    def flatten(self, value: Any, name: str) -> list[Any]:
        """Return the leaves of `value`, in the order of `paths`. Lists and tuples are interchangeable.

        Raises:
            ValueError: If `value` has a different structure. The message refers to it as `name`.
        """
        if self.is_leaf:
            return [value]
        children = self._children
        if self._is_dict:
            if not isinstance(value, dict) or value.keys() != children.keys():
                raise ValueError(self._describe_mismatch(value, name))
            value = map(value.__getitem__, children)
        elif not isinstance(value, (list, tuple)) or len(value) != len(children):
            raise ValueError(self._describe_mismatch(value, name))
        if self._has_only_leaves:
            return list(value)
        return [leaf for child, item in zip(children.values(), value) for leaf in child.flatten(item, name)]

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        """Build a value with this structure from `leaves`. This is the inverse of `flatten`."""
        if self.is_leaf:
            return next(leaves)
        items = [child.unflatten(leaves) for child in self._children.values()]
        if self._is_dict:
            return dict(zip(self._children, items))
        if issubclass(self._container_type, list):
            return items
        make_tuple = getattr(self._container_type, "_make", tuple)  # named tuples have `_make`
        return make_tuple(items)

    def _describe_mismatch(self, value: Any, name: str) -> str:
        location = name + self._path
        if self._is_dict and isinstance(value, dict):
            missing = [f"is missing key {key!r}" for key in self._children if key not in value]
            unexpected = [f"has unexpected key {key!r}" for key in value if key not in self._children]
            return f"{location} {' and '.join(missing[:3] + unexpected[:3])}"
        expected = "a dict" if self._is_dict else "a list or tuple"
        actual = type(value).__name__
        if isinstance(value, list | tuple | dict):
            actual += f" of length {len(value)}"
        return f"{location} must be {expected} of length {len(self._children)}, got {actual}"
