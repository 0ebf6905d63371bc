"""A GRPO step of a small GPT: cut anew by ``max_tokens``, and packed whole."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import pad, silu

from nemo_distloss import cpu
from nemo_distloss.cli.bench.measure import Case
from nemo_distloss.losses import PolicyLoss
from nemo_distloss.megatron import forward_backward
from nemo_distloss.megatron.batch.balance import share_out
from nemo_distloss.models.layers.gpt import gpt_block

_GROUPS = 20
_GROUP_SIZE = 4
_TRAINED_GROUPS = 8
_DP = 8  # for the balance, which is only counted


def _model(width: int, size: int, length: int, dtype: torch.dtype) -> DistributedDataParallel:
    """Its output layer has about a quarter of the weights that are multiplied, as Qwen2.5-0.5B's does."""
    config = TransformerConfig(
        num_layers=6,
        hidden_size=width,
        ffn_hidden_size=4 * width,
        num_attention_heads=4,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
    )
    core = GPTModel(config, gpt_block(config), size, length, position_embedding_type="rope").cuda().to(dtype)
    return DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), core)


def _packed(lengths: Tensor, advantages: Tensor, size: int) -> dict[str, Tensor]:
    """The first half of each sequence is its prompt."""
    positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
    tokens, labels = torch.randint(size, (2, *positions.shape))
    mask = positions >= lengths.repeat_interleave(lengths) // 2
    batch = {"tokens": tokens, "labels": labels, "position_ids": positions, "loss_mask": mask}
    return batch | {"advantages": advantages, "cu_seqlens": pad(lengths.cumsum(0), (1, 0)).int()}


def grpo_step(device: torch.device, shrink: int) -> Case:
    on_gpu = device.type == "cuda"
    if not on_gpu:
        cpu.enable()
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    width, size, shortest = (n * (4 if on_gpu else 1) // shrink for n in (256, 8192, 64))
    max_tokens = 32 * shortest
    model = _model(width, size, 4 * shortest, torch.bfloat16 if on_gpu else torch.float32)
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
