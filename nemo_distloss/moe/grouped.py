"""The experts' products as two grouped ones, where the device has those."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from nemo_distloss.moe.dispatch import Work, combine


def has_grouped_products(work: Work, fc2: Tensor) -> bool:
    aligned = fc2.shape[1] % 8 == 0 and fc2.shape[2] % 8 == 0
    if not (fc2.is_cuda and fc2.dtype == torch.bfloat16 and aligned and hasattr(torch.nn.functional, "grouped_mm")):
        return False
    major = torch.cuda.get_device_capability(fc2.device)[0]
    # On capability 10, some releases of torch leave the weight gradient of an empty group unwritten.
    return (major == 9 and any(work.counts)) or (major == 10 and all(work.counts))


def grouped(work: Work, fc1: Tensor, fc2: Tensor) -> Tensor:
    ends = torch.tensor(list(accumulate(work.counts)), dtype=torch.int32).to(fc1.device, non_blocking=True)
    pre = torch.nn.functional.grouped_mm(work.tokens[work.rows], fc1.mT, offs=ends)
    ffn = fc2.shape[2]
    hidden = gelu(pre) if pre.shape[1] == ffn else silu(pre[:, :ffn]) * pre[:, ffn:]
    return combine(torch.nn.functional.grouped_mm(hidden, fc2.mT, offs=ends), work)
