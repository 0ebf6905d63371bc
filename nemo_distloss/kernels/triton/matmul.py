"""A GEMM of 16-bit factors into an fp32 result, for the releases of torch that cannot ask cuBLAS for one."""

import triton
import triton.language as tl
from torch import Tensor

from nemo_distloss.kernels.triton.common import on_device_of

_TILE = 128
_DEPTH = 64
_BAND = 8  # programs that follow each other take tiles from so many rows, and so share the factors in the cache


@triton.jit
def matmul_kernel(
    out,
    left,
    right,
    height,
    width,
    depth,
    out_row_stride,
    out_column_stride,
    left_row_stride,
    left_column_stride,
    right_row_stride,
    right_column_stride,
    HEIGHT_UNIT: tl.constexpr,
    WIDTH_UNIT: tl.constexpr,
    DEPTH_UNIT: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
):
    # A mask keeps the loads wide only if its bound is visibly a multiple of 8, and Triton by itself looks for 16.
    height = height // HEIGHT_UNIT * HEIGHT_UNIT
    width = width // WIDTH_UNIT * WIDTH_UNIT
    depth = depth // DEPTH_UNIT * DEPTH_UNIT
    tiles_in_band = BAND * tl.cdiv(width, TILE)
    first_row = tl.program_id(0) // tiles_in_band * BAND
    place = tl.program_id(0) % tiles_in_band
    band_height = tl.minimum(BAND, tl.cdiv(height, TILE) - first_row)
    rows = ((first_row + place % band_height) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = (place // band_height * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]

    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, DEPTH):
        inner = (start + tl.arange(0, DEPTH)).to(tl.int64)
        from_left = left + rows * left_row_stride + inner[None, :] * left_column_stride
        from_right = right + inner[:, None] * right_row_stride + columns * right_column_stride
        left_part = tl.load(from_left, mask=(rows < height) & (inner[None, :] < depth), other=0.0)
        right_part = tl.load(from_right, mask=(inner[:, None] < depth) & (columns < width), other=0.0)
        total = tl.dot(left_part, right_part, total)

    target = out + rows * out_row_stride + columns * out_column_stride
    inside = (rows < height) & (columns < width)
    if ADD:
        total += tl.load(target, mask=inside, other=0.0)
    tl.store(target, total, mask=inside)


def wide_matmul(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    height, width = out.shape
    layout = height, width, len(right), *out.stride(), *left.stride(), *right.stride()
    units = [1 if size % 8 else 8 for size in layout[:3]]
    with on_device_of(out):
        launch = matmul_kernel[(triton.cdiv(height, _TILE) * triton.cdiv(width, _TILE),)]
        launch(out, left, right, *layout, *units, add, _TILE, _DEPTH, _BAND, num_warps=8, num_stages=3)
