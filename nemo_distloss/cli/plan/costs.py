"""What a head holds beyond the gradients, and what it reads and writes outside its GEMMs, in forward and backward."""

from typing import NamedTuple, cast

import torch

from nemo_distloss.cli.plan.job import DTYPES, Job, Sizes
from nemo_distloss.vocab.head.plan import HeadOptions, Schedule, Workload, make_plan

_FP32 = 4
# Megatron's cross-entropy reads its fp32 logits for the maximum and for the sum. It rewrites them to subtract, to
# exponentiate, to divide, and in backward to scale.
_STOCK_FP32_PASSES = 2 + 2 * 4
_KERNEL_PASSES = 3  # ours read the logits in forward, and read and write them in backward


class Costs(NamedTuple):
    memory: int
    moved: int
    gemms: float  # in GEMMs over all tokens
    schedule: Schedule | None = None


def fused(job: Job, sizes: Sizes) -> Costs:
    dtype = DTYPES[sizes.dtype]
    is_sum = sizes.loss != "dpo"
    work = Workload(
        tokens=sizes.tokens,
        rows=round(sizes.tokens * sizes.unmasked) if job.skip_ignored else sizes.tokens,
        columns=-(-sizes.vocab_size // sizes.tp),
        hidden_size=sizes.hidden_size,
        dtype=dtype,
        logit_dtype=dtype,
        device=torch.device("cuda" if sizes.device == "gpu" else "cpu"),
        is_trained=True,
        is_sum=is_sum,
        copies_weight_grad=not job.is_frozen and not (is_sum and sizes.grad_dtype == "fp32"),
    )
    plan = make_plan(work, HeadOptions(cast(Schedule, sizes.schedule), sizes.chunk_size))
    hidden = work.rows * work.hidden_size
    moved = _KERNEL_PASSES * work.rows * work.columns * dtype.itemsize + 2 * hidden * dtype.itemsize
    if plan.schedule == "recompute" and dtype.itemsize < _FP32:  # the hidden states' gradient is summed in fp32
        moved += hidden * (_FP32 + dtype.itemsize)
    if plan.schedule == "chunk" and work.copies_weight_grad:  # that copy is added to main_grad
        moved += work.columns * work.hidden_size * (_FP32 + 2 * DTYPES[sizes.grad_dtype].itemsize)
    gemms = 3 + (plan.schedule == "recompute") - job.is_frozen
    return Costs(plan.nbytes, moved, gemms * work.rows / work.tokens, plan.schedule)


def from_logits(job: Job, sizes: Sizes) -> Costs:
    """Ours after the model's own output layer. It holds the logits and their gradient."""
    nbytes = sizes.tokens * job.padded_vocab_size // sizes.tp * DTYPES[sizes.dtype].itemsize
    return Costs(2 * nbytes, _KERNEL_PASSES * nbytes, 3 - job.is_frozen)


def stock(job: Job, sizes: Sizes) -> Costs:
    """Megatron's output layer and its unfused cross-entropy, which works on an fp32 copy of 16-bit logits."""
    logits = sizes.tokens * job.padded_vocab_size // sizes.tp
    narrow = DTYPES[sizes.dtype].itemsize % _FP32
    conversions = 2 * (narrow + _FP32) if narrow else 0
    return Costs(logits * (_FP32 + narrow), logits * (_STOCK_FP32_PASSES * _FP32 + conversions), 3 - job.is_frozen)
