"""The experts on a GPU, beside their bare GEMMs and their other kernels. Ours need torch alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nemo_distloss.cli.bench.measure import Case, Contender
from nemo_distloss.cli.bench.softmax import OURS, installed
from nemo_distloss.kernels.experts.ops import activate, activate_backward_, gather_sum
from nemo_distloss.moe.dispatch import Work
from nemo_distloss.moe.grouped import Gemms, GroupedGemms, SeparateGemms, gemms_for, grouped
from nemo_distloss.moe.permutation import Permutation, sort_by_expert

_TOP_K = 8


def _bare_gemms(gemms: Gemms, fc1: Tensor, fc2: Tensor) -> Callable[[], None]:
    """The six GEMMs of forward and backward, on rows that are sorted already."""
    _, width, ffn = fc2.shape
    rows, pre, hidden = (fc1.new_empty(len(gemms.permutation.order), n).normal_() for n in (width, 2 * ffn, ffn))

    def run() -> None:
        gemms.multiply(rows, fc1.mT)
        gemms.multiply(hidden, fc2.mT)
        gemms.multiply(rows, fc2)
        gemms.multiply(pre, fc1)
        gemms.weight_grads(rows, hidden)
        gemms.weight_grads(pre, rows)

    return run


def _other_kernels(permutation: Permutation, tokens: Tensor, ffn: int) -> dict[str, Callable[[], object]]:
    rows = tokens.index_select(0, permutation.tokens)
    pre, hidden = (tokens.new_empty(len(rows), n).normal_() for n in (2 * ffn, ffn))
    weights = torch.rand(len(rows), device=rows.device)
    return {
        "taking the rows, once of three times": partial(tokens.index_select, 0, permutation.tokens),
        "summing the rows, once of twice": partial(gather_sum, rows, permutation.places),
        "SwiGLU, forward": partial(activate, pre, weights, ffn),
        "SwiGLU, backward": partial(activate_backward_, pre, weights, hidden),
    }


def _liger(tokens: Tensor, weights: Tensor, fc1: Tensor, fc2: Tensor, choices: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(tokens, fc1, fc2, choices.int(), weights)


def experts(device: torch.device, shrink: int) -> Case:
    """Those of a Qwen3-30B-A3B layer, given their routing."""
    length, width, ffn, count = 8192 // shrink, 2048 // shrink, 768 // shrink, max(_TOP_K, 128 // shrink)
    shapes = (length, width), (length, width), (count, 2 * ffn, width), (count, width, ffn)
    tokens, upstream, fc1, fc2 = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes)
    weights, choices = torch.randn(length, count, device=device).softmax(-1).topk(_TOP_K)
    inputs = [each.detach().requires_grad_() for each in (tokens, weights, fc1.div_(width**0.5), fc2.div_(ffn**0.5))]

    def contender(function: Callable[..., Tensor]) -> Contender:
        def run() -> list[Tensor]:
            output = function(*inputs)
            return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]

        return run

    def ours(tokens: Tensor, weights: Tensor, fc1: Tensor, fc2: Tensor, separately: bool = False) -> Tensor:
        permutation = sort_by_expert(choices, count)
        return grouped(Work(tokens, weights, permutation), fc1, fc2, SeparateGemms(permutation) if separately else None)

    permutation = sort_by_expert(choices, count)
    contenders = {OURS: contender(ours)}
    floors: dict[str, Callable[[], object]] = {}
    if isinstance(gemms := gemms_for(permutation, fc2), GroupedGemms):
        contenders[f"{OURS}, without grouped_mm"] = contender(partial(ours, separately=True))
        floors["six bare grouped_mm"] = _bare_gemms(gemms, fc1, fc2)
    floors["six bare GEMMs for each expert"] = _bare_gemms(SeparateGemms(permutation), fc1, fc2)
    if installed("liger_kernel"):
        contenders["Liger-Kernel"] = contender(partial(_liger, choices=choices))
    title = f"experts, {length} tokens, width {width}, top-{_TOP_K} of {count} SwiGLU experts of width {ffn}, bf16"
    return Case(title, contenders, floors | _other_kernels(permutation, tokens, ffn), inputs, tolerance=3e-2)
