"""The kernels of a support in plain torch. They gather a block of rows at a time, which bounds the copies."""

import torch
from torch import Tensor

from nemo_distloss.kernels.interface import block_elements, stat_dtype


def _blocks(entries: int, like: Tensor) -> list[slice]:
    size = max(1, block_elements(like.device) // like.shape[1])
    return [slice(start, min(entries, start + size)) for start in range(0, entries, size)]


def gathered_dots(hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    flat = columns.flatten()
    dots = hidden.new_empty(len(flat), dtype=stat_dtype(hidden.dtype))
    for block in _blocks(len(flat), hidden):
        rows = torch.arange(block.start, block.stop, device=hidden.device) // columns.shape[1]
        dots[block] = weight[flat[block].clamp(min=0)].to(dots.dtype).mul_(hidden[rows]).sum(1)
    return dots.masked_fill_(flat < 0, 0).view(columns.shape)


def gathered_sums(out: Tensor, source: Tensor, index: Tensor, scales: Tensor, offsets: Tensor, add: bool) -> None:
    total = (out if add else out.zero_()).to(scales.dtype)
    entries = torch.arange(len(index), device=out.device)
    targets = (torch.searchsorted(offsets, entries, right=True) - 1).clamp(0, len(out) - 1)
    is_unread = (scales == 0) | (entries < offsets[0]) | (entries >= offsets[-1])
    for block in _blocks(len(index), source):
        terms = (source[index[block].clamp(min=0)] * scales[block, None]).masked_fill_(is_unread[block, None], 0)
        if out.is_cpu:  # on each device, the op that adds in a fixed order
            total.index_add_(0, targets[block], terms)
        else:
            total.index_put_((targets[block],), terms, accumulate=True)
    if total is not out:
        out.copy_(total)
