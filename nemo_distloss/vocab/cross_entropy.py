"""Cross-entropy over a vocabulary that may be split across ranks."""

import torch
from torch import Tensor

from nemo_distloss._checks import check_integer, check_shape
from nemo_distloss._numbers import as_divisor
from nemo_distloss.distributed.collectives import scale_grad, sum_over
from nemo_distloss.distributed.groups import Group, rank_in, resolve, size_of
from nemo_distloss.distributed.sequence import (
    checked_cu_seqlens,
    cp_grad_factor,
    local_positions,
    zigzag_multiple,
)
from nemo_distloss.vocab.geometry import IGNORE_INDEX, Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.logits import Logits
from nemo_distloss.vocab.head.plan import HeadOptions, Schedule


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab: Vocab | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    token_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    overwrite_logits: bool = False,
) -> Tensor:
    """The cross-entropy of this rank's columns of the logits: one all-gather forward, no collective backward.

    Args:
        logits: ``[..., columns on this rank]``.
        labels: ``[...]`` ids in the whole vocabulary, the same on every rank of the group.
        vocab: How the vocabulary is split and padded. ``None`` means ``Vocab()``.
        ignore_index: The label of masked tokens. It may be a real id.
        reduction: ``"none"``, ``"sum"`` or ``"mean"``. Where nothing counts, the mean is 0.
        token_weights: ``[...]``. They multiply each token's loss, and the mean divides by their sum.
            A token of weight 0 is ignored.
        label_smoothing: As in torch, over the real vocabulary.
        z_loss: Adds ``z_loss * logsumexp ** 2`` to each token's loss, before its weight.
        softcap: Replaces the logits by ``softcap * tanh(logits / softcap)``.
        overwrite_logits: Write the gradient over the logits in backward, for no extra memory. Whatever
            saved the logits for later in backward, a second backward too, then raises. A checkpointed
            function must get them as a positional argument for that, and ``torch.compile`` is refused.

    Returns:
        The loss, the same on every rank: fp64 for fp64 logits, otherwise fp32.
    """
    return Head(Logits(logits, vocab, overwrite_logits)).cross_entropy(
        labels,
        ignore_index=ignore_index,
        reduction=reduction,
        token_weights=token_weights,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
    )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    sequence_parallel: bool = False,
    vocab: Vocab | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    token_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    schedule: Schedule = "auto",
    chunk_size: int | None = None,
    skip_ignored: bool = True,
) -> Tensor:
    """``cross_entropy(F.linear(hidden, weight, bias), ...)`` through the fused head.

    Under TP it costs one all-gather, or one for each chunk, and one reduction of the gradient of ``hidden``.

    Args:
        hidden: ``[..., H]``, the same on every rank unless ``sequence_parallel``.
        weight: ``[columns on this rank, H]``.
        labels: ``[...]``, always whole.
        bias: ``[columns on this rank]``.
        sequence_parallel: Dimension 0 of ``hidden`` is split evenly over the vocabulary's group.
        schedule: How memory is spent. ``"keep"`` holds the logits once, for three GEMMs.
            ``"chunk"`` holds a chunk of them and the weight's gradient in fp32, also for three, and serves
            only a sum or a mean. ``"recompute"`` holds a slab of columns, for four. ``"auto"`` takes the
            smaller of the first two, or ``"recompute"`` where that would be a ``"chunk"`` that cannot serve.
        chunk_size: No more logits exist at once than so many rows have. It is the same on every rank.
            By default a chunk is about 100 MiB on a CPU and 768 MiB on a GPU, and ``"keep"`` has no bound.
        skip_ignored: Multiply only the unmasked rows. On a GPU, finding them is one host sync.
            ``False`` multiplies every row and has no host sync.

    The other arguments are those of ``cross_entropy``.
    """
    options = HeadOptions(schedule, chunk_size, skip_ignored)
    head = Head(FusedLogits(hidden, weight, bias, vocab, options, sequence_parallel=sequence_parallel))
    return head.cross_entropy(
        labels,
        ignore_index=ignore_index,
        reduction=reduction,
        token_weights=token_weights,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
    )


def dist_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab: Vocab | None = None,
    cp_group: Group = "auto",
    cp_grad: str = "sum",
    layout: str = "zigzag",
    cu_seqlens: Tensor | None = None,
    ignore_index: int = IGNORE_INDEX,
    token_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    overwrite_logits: bool = False,
) -> Tensor:
    """The mean next-token loss of sequences that are split over ``cp_group``.

    It costs one all-gather over TP and one all-reduce over CP, both forward.

    Args:
        logits: ``[batch, positions on this rank, columns on this rank]``.
        labels: ``[batch, sequence]``, whole and unshifted: position ``i`` predicts ``labels[:, i + 1]``.
        cp_group: The ranks that share each sequence.
        cp_grad: What the trainer does with parameter gradients over CP. ``"sum"`` leaves ours as they
            are; ``"mean"`` multiplies them by the group's size.
        layout: ``"zigzag"``, Megatron's, which splits each packed sequence on its own, or
            ``"contiguous"``, which splits the whole row.
        cu_seqlens: The padded cu_seqlens of packed sequences before any split; the batch is then 1.
            Nothing is predicted across a boundary.
        token_weights: Aligned with ``labels``, and shifted with them.

    The other arguments are those of ``cross_entropy``.
    """
    head = Head(Logits(logits, vocab, overwrite_logits))
    if logits.dim() != 3:
        raise ValueError(f"logits must be (batch, positions, vocabulary), got {tuple(logits.shape)}")
    group = resolve(cp_group, "cp")
    ranks, factor = size_of(group), cp_grad_factor(cp_grad, group)
    batch, length = logits.shape[0], logits.shape[1] * ranks
    check_integer("labels", labels)
    check_shape("labels", labels, (batch, length), logits.device)

    has_next = torch.arange(length, device=logits.device) < length - 1
    if cu_seqlens is not None:
        multiple = zigzag_multiple(ranks) if layout == "zigzag" else 1
        cu_seqlens = checked_cu_seqlens(cu_seqlens, batch, length, multiple).to(logits.device)
        has_next = has_next.index_fill(0, (cu_seqlens[1:] - 1) % length, False) if length else has_next
    targets = labels.long().roll(-1, 1)
    weights = (has_next & (targets != ignore_index)).to(head.dtype)
    if token_weights is not None:
        check_shape("token_weights", token_weights, (batch, length), logits.device)
        weights = torch.where(weights != 0, token_weights.roll(-1, 1).to(head.dtype), 0)

    positions = local_positions(length, rank_in(group), ranks, logits.device, layout, cu_seqlens)
    local_share = head.cross_entropy(
        targets[:, positions],
        ignore_index=ignore_index,
        reduction="sum",
        token_weights=weights[:, positions] / as_divisor(weights.sum()),  # a sum may overflow where the mean does not
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
    )
    return scale_grad(sum_over(local_share, group), factor)
