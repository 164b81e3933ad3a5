"""Lets the caller of a long rendering stop it, or make it wait while another client's runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_on_pause: ContextVar[Callable[[], None] | None] = ContextVar("on_pause", default=None)


@contextmanager
def pausing(on_pause: Callable[[], None]) -> Iterator[None]:
    """Rendering in this block calls `on_pause` for each message and each few thousand characters.

    No lock is held then, so it may block. To stop the rendering it raises a BaseException that is no
    Exception, such as CancelledError: any Exception would pass for the template's own.
    """
    token = _on_pause.set(on_pause)
    try:
        yield
    finally:
        _on_pause.reset(token)


def pause() -> None:
    if on_pause := _on_pause.get():
        on_pause()
