"""The steps on labels and weights that come before any logits, in plain torch."""

import torch
from torch import Tensor

from nemo_distloss._numbers import as_divisor
from nemo_distloss.kernels.interface import counted_labels


def mask_tokens(
    labels: Tensor, weights: Tensor | None, ignore_index: int, dtype: torch.dtype, for_mean: bool
) -> tuple[Tensor, Tensor]:
    mask = labels != ignore_index
    if weights is None:
        weights = mask.to(dtype)
    else:
        mask &= weights != 0
        weights = torch.where(mask, weights.to(dtype), 0)
    return counted_labels(labels, mask), weights / as_divisor(weights.sum()) if for_mean else weights


def unmasked_first(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    is_masked = labels < 0
    order = is_masked.byte().argsort(stable=True)
    return order, labels[order], len(labels) - is_masked.sum()
