"""For the two log-prob functions of ``nemo_rl.distributed.model_utils``: on padded rows, and on a packed one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_count, check_integer, check_shape
from nemo_distloss.distributed.collectives import gather, pad_to
from nemo_distloss.distributed.groups import rank_in, resolve, size_of
from nemo_distloss.distributed.sequence import checked_cu_seqlens, local_positions, zigzag_multiple
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.logits import Logits


def _refuse_filtering(sampling_params: Any) -> None:
    """Their temperature is not this function's business: NeMo-RL's callers have applied it to the logits."""
    is_on = {
        "top_k": (getattr(sampling_params, "top_k", None) or 0) > 0,
        "top_p": getattr(sampling_params, "top_p", None) not in (None, 1.0),
        "replay_sampling_mask": getattr(sampling_params, "replay_sampling_mask", False),
    }
    for name in filter(is_on.get, is_on):
        raise ValueError(
            f"sampling_params.{name}={getattr(sampling_params, name)!r} is not implemented: "
            "these log-probs are over the whole vocabulary"
        )


def _checked_head(
    logits: Tensor,
    columns: tuple[int, int],
    tp_group: ProcessGroup | None,
    chunk_size: int | None,
    sampling_params: Any,
) -> Head:
    _refuse_filtering(sampling_params)
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    head = Head(Logits(logits, Vocab(None, tp_group)))
    expected = head.shard.start, head.shard.start + head.shard.width
    if columns != expected:
        raise ValueError(
            f"vocab_start_index and vocab_end_index must be {expected} for these logits on this rank of the TP group, "
            f"got {columns}"
        )
    return head


def _whole_log_probs(
    head: Head, labels: Tensor, held: list[Tensor], group: ProcessGroup | None, inference_only: bool
) -> Tensor:
    """From this CP rank's labels, all ranks' log-probs in order. ``held`` has each rank's positions."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not inference_only):
        return gather(head.token_log_probs(labels).log_probs, group, dim=1)[:, torch.cat(held).argsort()]


def from_parallel_logits_to_logprobs(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    tp_group: ProcessGroup | None,
    inference_only: bool = False,
    cp_group: ProcessGroup | None = None,
    chunk_size: int | None = None,
    sampling_params: Any = None,
) -> Tensor:
    """The log-prob of each token after the first, as ``[batch, sequence - 1]``, whole on every rank.

    Under CP, the gradient is the sum of all the ranks' gradients, and so CP times that of a loss which they share.
    NeMo-RL's trainer averages it again.

    Args:
        vocab_parallel_logits: ``[batch, positions on this rank, columns on this rank]``. Under CP the positions are
            Megatron's zigzag, of a sequence that may have been padded.
        target: ``[batch, sequence]``, whole and not shifted.
        vocab_start_index: The id of this rank's first column. ``vocab_end_index`` is one past its last.
        inference_only: Keep nothing for backward.
        chunk_size: NeMo-RL's bound on the positions that it copies to fp32 at once. Here none are.
    """
    columns = vocab_start_index, vocab_end_index
    head = _checked_head(vocab_parallel_logits, columns, tp_group, chunk_size, sampling_params)
    check_integer("target", target)
    group = resolve(cp_group, "cp")
    ranks = size_of(group)
    if len(head.shape) != 2 or target.dim() != 2 or target.shape[1] > head.shape[1] * ranks:
        raise ValueError(
            f"target must be (batch, sequence), and the logits must have at least sequence / {ranks} positions, "
            f"got {tuple(target.shape)} and {tuple(vocab_parallel_logits.shape)}"
        )
    length = head.shape[1] * ranks
    labels = pad_to(target[:, 1:].long(), length, dim=1)
    held = [local_positions(length, rank, ranks, labels.device) for rank in range(ranks)]
    log_probs = _whole_log_probs(head, labels[:, held[rank_in(group)]], held, group, inference_only)
    return log_probs[:, : target[:, 1:].shape[1]]


def _rolled_in_each_sequence(target: Tensor, cu_seqlens: Tensor) -> Tensor:
    """As NeMo-RL shifts: the last position of a sequence gets the sequence's first token."""
    places = torch.arange(target.shape[1], device=target.device)
    sequences = torch.searchsorted(cu_seqlens[1:], places, right=True)
    return target[:, torch.where(places + 1 == cu_seqlens[sequences + 1], cu_seqlens[sequences], places + 1)]


def from_parallel_logits_to_logprobs_packed_sequences(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    cu_seqlens_padded: Tensor | Sequence[int],
    unpacked_seqlen: int,
    vocab_start_index: int,
    vocab_end_index: int,
    group: ProcessGroup | None,
    inference_only: bool = False,
    cp_group: ProcessGroup | None = None,
    chunk_size: int | None = None,
    sampling_params: Any = None,
    target_is_pre_rolled: bool = False,
    return_packed_layout: bool = False,
) -> Tensor:
    """The same for one packed row, as ``[sequences, unpacked_seqlen - 1]`` with 0 past each sequence's padded end.

    Args:
        vocab_parallel_logits: ``[1, positions on this rank, columns on this rank]``. Under CP each sequence has its
            own zigzag.
        target: ``[1, positions]``, whole and not shifted.
        cu_seqlens_padded: Those of the whole row, from 0 to its length.
        group: The TP group.
        target_is_pre_rolled: ``target`` is already shifted, and has only this CP rank's positions.
        return_packed_layout: Return ``[1, positions - 1]`` instead.

    The gradient and the other arguments are those of ``from_parallel_logits_to_logprobs``.
    """
    columns = vocab_start_index, vocab_end_index
    head = _checked_head(vocab_parallel_logits, columns, group, chunk_size, sampling_params)
    if len(head.shape) != 2:
        raise ValueError(f"the logits must be (1, positions, columns), got {tuple(vocab_parallel_logits.shape)}")
    cp = resolve(cp_group, "cp")
    ranks = size_of(cp)
    length = head.shape[1] * ranks
    cu_seqlens = checked_cu_seqlens(torch.as_tensor(cu_seqlens_padded), head.shape[0], length, zigzag_multiple(ranks))
    cu_seqlens = cu_seqlens.to(head.device, non_blocking=True)
    held = [local_positions(length, rank, ranks, head.device, cu_seqlens=cu_seqlens) for rank in range(ranks)]
    check_integer("target", target)
    check_shape("target", target, head.shape if target_is_pre_rolled else (1, length), head.device)
    if not target_is_pre_rolled:
        target = _rolled_in_each_sequence(target.long(), cu_seqlens)[:, held[rank_in(cp)]]
    log_probs = _whole_log_probs(head, target, held, cp, inference_only)
    if return_packed_layout:
        return log_probs[:, :-1]
    check_count("unpacked_seqlen", unpacked_seqlen)
    places = cu_seqlens[:-1, None] + torch.arange(unpacked_seqlen - 1, device=head.device)
    return torch.where(places + 1 < cu_seqlens[1:, None], log_probs[0, places.clamp(max=length - 1)], 0)
