"""A GRPO step of a small GPT: cut anew by ``max_tokens``, and packed whole."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_distloss.cli.bench.gpt import small_gpt, start_megatron
from nemo_distloss.cli.bench.measure import Case
from nemo_distloss.losses import PolicyLoss
from nemo_distloss.megatron import forward_backward
from nemo_distloss.megatron.batch.balance import share_out

_GROUPS = 20
_GROUP_SIZE = 4
_TRAINED_GROUPS = 8
_DP = 8  # for the balance, which is only counted


def _packed(lengths: Tensor, advantages: Tensor, size: int) -> dict[str, Tensor]:
    """The first half of each sequence is its prompt."""
    positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
    tokens, labels = torch.randint(size, (2, *positions.shape))
    mask = positions >= lengths.repeat_interleave(lengths) // 2
    batch = {"tokens": tokens, "labels": labels, "position_ids": positions, "loss_mask": mask}
    return batch | {"advantages": advantages, "cu_seqlens": pad(lengths.cumsum(0), (1, 0)).int()}


def grpo_step(device: torch.device, shrink: int) -> Case:
    on_gpu = device.type == "cuda"
    start_megatron(device)
    width, size, shortest = (n * (4 if on_gpu else 1) // shrink for n in (256, 8192, 64))
    max_tokens = 32 * shortest
    # Its output layer has about a quarter of the weights that are multiplied, as Qwen2.5-0.5B's does.
    model = small_gpt(device, width, size, 4 * shortest)
    lengths = torch.randint(shortest, 4 * shortest + 1, (_GROUPS * _GROUP_SIZE,))
    is_trained = (torch.randperm(_GROUPS) < _TRAINED_GROUPS).repeat_interleave(_GROUP_SIZE)
    advantages = (1 + torch.randn(len(lengths))) * is_trained
    (rows,) = share_out(lengths.tolist(), 1, max_tokens)
    batches = [_packed(lengths[row], advantages[row], size) for row in rows]

    def step(**options: Any) -> Sequence[Tensor]:
        model.zero_grad_buffer()
        metrics = forward_backward(model, batches, PolicyLoss(), **options)
        return torch.tensor(metrics["loss"], device=device), model.buffers[0].grad_data

    sizes = lengths[is_trained].tolist()
    loads = [sum(sizes[example] for row in share for example in row) for share in share_out(sizes, _DP, max_tokens)]
    title = (
        f"a GRPO step, 6 layers of width {width}, vocabulary {size}, {int(lengths.sum())} tokens of which {sum(sizes)} "
        f"run. At DP {_DP} the busiest rank would have {max(loads) * _DP / sum(loads):.2f} times the mean"
    )
    contenders: dict[str, Any] = {
        f"max_tokens={max_tokens}": partial(step, max_tokens=max_tokens),
        "packed whole": step,
        "packed whole, skip_ignored=False": partial(step, skip_ignored=False),
    }
    return Case(title, contenders, tolerance=3e-2 if on_gpu else 1e-3)
