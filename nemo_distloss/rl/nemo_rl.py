"""For ``nemo_rl.distributed.model_utils.from_parallel_logits_to_logprobs``."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_count, check_integer
from nemo_distloss.distributed.collectives import gather, pad_to
from nemo_distloss.distributed.groups import rank_in, resolve, size_of
from nemo_distloss.distributed.sequence import local_positions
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
    _refuse_filtering(sampling_params)
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    head = Head(Logits(vocab_parallel_logits, Vocab(None, tp_group)))
    columns = head.shard.start, head.shard.start + head.shard.width
    if (vocab_start_index, vocab_end_index) != columns:
        raise ValueError(
            f"vocab_start_index and vocab_end_index must be {columns} for these logits on this rank of tp_group, "
            f"got {(vocab_start_index, vocab_end_index)}"
        )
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
    with torch.set_grad_enabled(torch.is_grad_enabled() and not inference_only):
        ours = head.token_log_probs(labels[:, held[rank_in(group)]]).log_probs
        return gather(ours, group, dim=1)[:, torch.cat(held).argsort()[: target[:, 1:].shape[1]]]
