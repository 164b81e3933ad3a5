"""Lets the thread that runs a long job cancel it, at points that the job marks with `pace`."""

import threading
from collections.abc import Callable


class Interrupted(BaseException):
    """The job was cancelled. It is not an Exception, so that no handler mistakes it for a bad request."""


class _Pacer(threading.local):
    check: Callable[[], None] | None = None


_pacer = _Pacer()


def pace() -> None:
    """Call it every millisecond or so of long work, and never under a lock.

    It may raise Interrupted.
    """
    if (check := _pacer.check) is not None:
        check()


def set_pacer(check: Callable[[], None] | None) -> None:
    """What `pace` calls on this thread from now on."""
    _pacer.check = check
