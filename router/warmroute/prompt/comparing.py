"""Where two prompts part."""

from collections.abc import Sequence


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that both have. They must be of one type, since slices are compared.

    The bisection compares only the part in doubt, so it reads each item about once, and in C.
    """
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
