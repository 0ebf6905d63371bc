"""Our MoE layer, beside Megatron's and the bare expert GEMMs."""

from collections.abc import Callable, Sequence
from typing import Any

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor

from nemo_distloss.cli.bench.gpt import start_megatron
from nemo_distloss.cli.bench.measure import Case, Contender
from nemo_distloss.megatron import moe_spec


def _bare_gemms(counts: list[int], fc1: Tensor, fc2: Tensor) -> Callable[[], None]:
    """Each expert's six GEMMs on its own tokens, into memory that already exists."""
    (_, width, ffn), total = fc2.shape, sum(counts)
    x, pre, hidden, y = (fc1.new_empty(total, n).normal_().split(counts) for n in (width, 2 * ffn, ffn, width))
    x_out, pre_out, hidden_out = (fc1.new_empty(max(counts), n) for n in (width, 2 * ffn, ffn))
    fc1_grad, fc2_grad = fc1.clone(), fc2.clone()

    def run() -> None:
        for e, count in enumerate(counts):
            torch.mm(x[e], fc1[e].T, out=pre_out[:count])
            torch.mm(hidden[e], fc2[e].T, out=x_out[:count])
        for e, count in enumerate(counts):
            torch.mm(y[e], fc2[e], out=hidden_out[:count])
            torch.mm(y[e].T, hidden[e], out=fc2_grad[e])
            torch.mm(pre[e].T, x[e], out=fc1_grad[e])
            torch.mm(pre[e], fc1[e], out=x_out[:count])

    return run


def _contender(layer: Any, hidden: Tensor) -> Contender:
    upstream = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)

    def run() -> Sequence[Tensor]:
        output = layer(hidden)[0]
        return output, torch.autograd.grad(output, [hidden, *layer.parameters()], upstream)[0]

    return run


def _case(device: torch.device, tokens: int, width: int, experts: int, ffn: int, top_k: int = 2) -> Case:
    start_megatron(device)
    vars(moe_utils).setdefault("te_general_gemm", None)  # Megatron forgets to define it without Transformer Engine
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    config = TransformerConfig(
        num_layers=1,
        hidden_size=width,
        num_attention_heads=8,
        ffn_hidden_size=ffn,
        num_moe_experts=experts,
        moe_router_topk=top_k,
        moe_router_dtype="fp32" if on_gpu else None,
        params_dtype=dtype,
        moe_aux_loss_coeff=0.01,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
    )
    specs = moe_spec(), get_gpt_layer_local_spec(experts).submodules.mlp
    ours, theirs = (build_module(spec, config=config).to(device) for spec in specs)
    fc1, fc2 = ours.layer.experts.fc1.detach(), ours.layer.experts.fc2.detach()
    ours.layer.gate.weight.data.copy_(theirs.router.weight)  # ours is fp32, and holds theirs exactly
    for expert, first, second in zip(theirs.experts.local_experts, fc1, fc2, strict=True):
        expert.linear_fc1.weight.data.copy_(first)
        expert.linear_fc2.weight.data.copy_(second)
    hidden, longer = (
        torch.randn(n, 1, width, device=device, dtype=dtype, requires_grad=True) for n in (tokens, 10 * tokens)
    )
    counts = ours.layer(hidden).tokens_per_expert.tolist()
    return Case(
        f"MoE layer, {tokens} tokens, width {width}, top-{top_k} of {experts} SwiGLU experts of width {ffn}, "
        f"{'bf16' if on_gpu else 'fp32'}",
        {"nemo_distloss": _contender(ours, hidden), "Megatron": _contender(theirs, hidden)},
        {
            "bare expert GEMMs": _bare_gemms(counts, fc1, fc2),
            "ours on ten times the tokens": _contender(ours, longer),
        },
        [hidden, fc1, fc2],
        tolerance=3e-2 if on_gpu else 1e-3,
    )


def moe_8(device: torch.device, shrink: int) -> Case:
    return _case(device, 4096 // shrink, 512, experts=8, ffn=1024)


def moe_64(device: torch.device, shrink: int) -> Case:
    return _case(device, 4096 // shrink, 512, experts=64, ffn=128)


def moe_128(device: torch.device, shrink: int) -> Case:
    return _case(device, 8192 // shrink, 2048 // shrink, experts=128, ffn=768 // shrink, top_k=8)
