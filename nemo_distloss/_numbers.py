"""Small arithmetic that several packages share."""

from torch import Tensor


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def as_divisor(count: Tensor) -> Tensor:
    """``count``, but 1 in place of 0, so that a mean over nothing is 0."""
    return count.masked_fill(count == 0, 1)
