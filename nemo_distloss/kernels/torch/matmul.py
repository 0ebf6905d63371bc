"""A GEMM with a wider result than its factors, in plain torch. It widens the factors, a block of rows at a time."""

from torch import Tensor

_BLOCK_ELEMENTS = 2**22


def wide_matmul(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    right = right.to(out.dtype)
    step = max(1, _BLOCK_ELEMENTS // max(1, *right.shape))
    for rows, factor in zip(out.split(step), left.split(step), strict=True):
        rows.addmm_(factor.to(out.dtype), right, beta=int(add))
