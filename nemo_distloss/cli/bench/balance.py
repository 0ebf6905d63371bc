"""What it costs to take ``global_aux_loss`` over the whole step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_distloss.cli.bench.gpt import small_gpt, start_megatron
from nemo_distloss.cli.bench.measure import Case
from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron import forward_backward, model_routed_experts, moe_spec

_MICRO_BATCHES = 8
_EXPERTS = 16


def _step(model: Any, batches: Sequence[Batch]) -> Sequence[Tensor]:
    model.zero_grad_buffer()
    forward_backward(model, batches, MaskedTokenLoss())
    return [model.module.decoder.layers[0].mlp.layer.gate.weight.main_grad]


def exact_balance(device: torch.device, shrink: int) -> Case:
    start_megatron(device)
    on_gpu = device.type == "cuda"
    width, size, length = (n * (4 if on_gpu else 1) // shrink for n in (256, 8192, 512))
    settings: dict[str, Any] = {"num_moe_experts": _EXPERTS, "moe_router_topk": 2, "moe_ffn_hidden_size": 2 * width}
    settings |= {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.01}
    exact, running = (
        small_gpt(device, width, size, length, moe_spec(exact_balance=each), **settings) for each in (True, False)
    )
    tokens, labels = torch.randint(size, (2, _MICRO_BATCHES, length))
    positions = torch.arange(length).expand_as(tokens)
    whole = {"tokens": tokens, "labels": labels, "position_ids": positions, "loss_mask": torch.ones_like(tokens)}
    batches = [{key: value[row, None] for key, value in whole.items()} for row in range(_MICRO_BATCHES)]
    recorded = model_routed_experts(running, batches)
    replaying = [batch | {"routed_experts": choices} for batch, choices in zip(batches, recorded, strict=True)]
    return Case(
        f"an MoE step, 6 layers of width {width}, top-2 of {_EXPERTS} experts, vocabulary {size}, "
        f"{_MICRO_BATCHES} micro-batches of {length} tokens",
        {
            "exact_balance=True": partial(_step, exact, batches),
            "replayed experts": partial(_step, running, replaying),
            "one micro-batch": partial(_step, running, [whole]),
        },
        {"the running mean": partial(_step, running, batches)},
        tolerance=1e-1 if on_gpu else 1e-2,  # another GEMM's rounding moves a few tokens to other experts
    )
