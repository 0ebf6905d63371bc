"""Log-probabilities of tokens and of sequences, over a vocabulary that may be split across ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._checks import is_dtensor
from nemo_distloss.distributed.collectives import scale_grad
from nemo_distloss.distributed.groups import Group, resolve
from nemo_distloss.distributed.sequence import cp_grad_factor, local_offsets, sum_sequences
from nemo_distloss.vocab.dtensor import sharded_like
from nemo_distloss.vocab.formula import TokenLogProbs
from nemo_distloss.vocab.geometry import IGNORE_INDEX, Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.logits import Logits
from nemo_distloss.vocab.head.plan import HeadOptions, Schedule
from nemo_distloss.vocab.softmax import log_softmax


class SequenceLogProbs(NamedTuple):
    sums: Tensor  # [sequences]
    lengths: Tensor  # [sequences] int64: how many labels count
    per_token: Tensor | None  # this rank's [batch, positions], 0 where ignored


def token_log_probs(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab: Vocab | None = None,
    ignore_index: int = IGNORE_INDEX,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    support: Tensor | None = None,
    overwrite_logits: bool = False,
) -> TokenLogProbs:
    """Each label's log-probability and, on request, each row's entropy. Both are differentiable.

    The logits are soft-capped first, then divided by ``temperature``. The other arguments and the
    collectives are those of ``cross_entropy``.

    ``support`` is ``[..., K]`` ids, such as those that top-k or top-p sampling left, with -1 for none. The softmax and
    the entropy then run over those ids and the label. A repeated id counts once. An unmasked token must have an id.
    """
    return Head(Logits(logits, vocab, overwrite_logits)).token_log_probs(
        labels, ignore_index=ignore_index, temperature=temperature, softcap=softcap, entropy=entropy, support=support
    )


def linear_token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    sequence_parallel: bool = False,
    vocab: Vocab | None = None,
    ignore_index: int = IGNORE_INDEX,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    support: Tensor | None = None,
    schedule: Schedule = "auto",
    chunk_size: int | None = None,
    skip_ignored: bool = True,
) -> TokenLogProbs:
    """``token_log_probs`` through the fused head, which ``linear_cross_entropy`` describes.

    With a ``support``, only its columns are multiplied. That is the same under every schedule, and needs no host sync.
    """
    options = HeadOptions(schedule, chunk_size, skip_ignored)
    head = Head(FusedLogits(hidden, weight, bias, vocab, options, sequence_parallel=sequence_parallel))
    return head.token_log_probs(
        labels, ignore_index=ignore_index, temperature=temperature, softcap=softcap, entropy=entropy, support=support
    )


def log_probs_at(
    logits: Tensor,
    ids: Tensor,
    *,
    vocab: Vocab | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The log-probabilities of K ids for each token, as ``[..., K]``.

    ``ids`` is ``[..., K]`` and may repeat. An id of -1 is none and gives 0, and a token without any is masked.
    Under TP each chunk of rows costs one all-gather of a few numbers a row, and one all-reduce of K. The other
    arguments are those of ``token_log_probs``.
    """
    return Head(Logits(logits, vocab)).log_probs_at(ids, temperature=temperature, softcap=softcap)


def linear_log_probs_at(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    *,
    bias: Tensor | None = None,
    sequence_parallel: bool = False,
    vocab: Vocab | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    schedule: Schedule = "auto",
    chunk_size: int | None = None,
    skip_ignored: bool = True,
) -> Tensor:
    """``log_probs_at`` through the fused head, which ``linear_cross_entropy`` describes."""
    options = HeadOptions(schedule, chunk_size, skip_ignored)
    head = Head(FusedLogits(hidden, weight, bias, vocab, options, sequence_parallel=sequence_parallel))
    return head.log_probs_at(ids, temperature=temperature, softcap=softcap)


def vocab_parallel_log_softmax(logits: Tensor, *, vocab: Vocab | None = None) -> Tensor:
    """This rank's columns of the log-softmax, in at least fp32, with ``-inf`` in the padding.

    One all-gather forward and one all-reduce backward. A ``DTensor`` gives a ``DTensor``.
    """
    source = Logits(logits, vocab)
    log_probs = log_softmax(source.logits, source.shard)
    return sharded_like(log_probs, logits) if is_dtensor(logits) else log_probs


def _sequence_log_probs(
    head: Head,
    labels: Tensor,
    per_token: bool,
    cu_seqlens: Tensor | None,
    cp_group: Group,
    cp_grad: str,
    **options: Any,
) -> SequenceLogProbs:
    if len(head.shape) != 2:
        raise ValueError(f"the leading dimensions must be (batch, positions), got {head.shape}")
    group = resolve(cp_group, "cp")
    factor, (batch, positions) = cp_grad_factor(cp_grad, group), head.shape
    offsets = local_offsets(cu_seqlens, batch, positions, group)
    tokens = head.token_log_probs(labels, **options)
    log_probs = scale_grad(tokens.log_probs, factor)
    both = torch.stack([log_probs, tokens.mask], dim=-1).double()  # fp64 counts exactly, in the same all-reduce
    sums, lengths = sum_sequences(both, offsets, group).unbind(-1)
    return SequenceLogProbs(sums.to(head.dtype, copy=True), lengths.long(), log_probs if per_token else None)


def compute_log_probs(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = IGNORE_INDEX,
    per_token: bool = False,
    *,
    vocab: Vocab | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    cu_seqlens: Tensor | None = None,
    cp_group: Group = "auto",
    cp_grad: str = "sum",
    overwrite_logits: bool = False,
) -> SequenceLogProbs:
    """Each sequence's summed log-probability and number of labels, whole and the same on every rank.

    It costs one all-gather over TP and one all-reduce over CP, both forward.

    Args:
        logits: ``[batch, positions on this rank, columns on this rank]``.
        labels: ``[batch, positions on this rank]``. They are not shifted.
        per_token: Also return this rank's log-probability at each position.
        cu_seqlens: The padded cu_seqlens of packed sequences before any split; the batch is then 1, and
            there is one result for each packed sequence. Under CP each has its own zigzag.
        cp_group: The ranks that share each sequence.
        cp_grad: What the trainer does with parameter gradients over CP. ``"sum"`` leaves ours as they
            are; ``"mean"`` multiplies them by the group's size.

    The other arguments are those of ``token_log_probs``.
    """
    head = Head(Logits(logits, vocab, overwrite_logits))
    options = {"ignore_index": ignore_index, "temperature": temperature, "softcap": softcap}
    return _sequence_log_probs(head, labels, per_token, cu_seqlens, cp_group, cp_grad, **options)


def linear_compute_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int = IGNORE_INDEX,
    per_token: bool = False,
    *,
    vocab: Vocab | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    cu_seqlens: Tensor | None = None,
    cp_group: Group = "auto",
    cp_grad: str = "sum",
    bias: Tensor | None = None,
    sequence_parallel: bool = False,
    schedule: Schedule = "auto",
    chunk_size: int | None = None,
    skip_ignored: bool = True,
) -> SequenceLogProbs:
    """``compute_log_probs`` through the fused head, which ``linear_cross_entropy`` describes.

    ``hidden`` is ``[batch, positions, H]``, so here ``sequence_parallel`` splits dimension 1.
    """
    head = Head(
        FusedLogits(
            hidden,
            weight,
            bias,
            vocab,
            HeadOptions(schedule, chunk_size, skip_ignored),
            sequence_dim=1 if sequence_parallel else 0,
            sequence_parallel=sequence_parallel,
        )
    )
    options = {"ignore_index": ignore_index, "temperature": temperature, "softcap": softcap}
    return _sequence_log_probs(head, labels, per_token, cu_seqlens, cp_group, cp_grad, **options)
