"""Postponing Ctrl-C while weights are being changed."""

# `signal` wraps these functions in enum conversions, which take longer than a small step.
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from types import FrameType


class defer_interrupts:
    """A context manager that delivers a SIGINT from inside its block only when the block ends."""

    __slots__ = ("_handler", "_pending_frames")

    def __enter__(self) -> None:
        self._pending_frames: dict[int, FrameType | None] = {}
        self._handler = getsignal(SIGINT)
        if callable(self._handler):  # no other kind of handler can raise an exception
            try:
                signal(SIGINT, self._pending_frames.__setitem__)
            except ValueError:  # this is not the main thread, so no handler can interrupt it
                self._handler = None

    def __exit__(self, *exception_info: object) -> None:
        if callable(self._handler):
            signal(SIGINT, self._handler)
            if self._pending_frames:
                self._handler(SIGINT, self._pending_frames[SIGINT])
