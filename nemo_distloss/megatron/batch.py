"""Takes a micro-batch from the data loader to a Megatron GPT model: device, CP slice and packing."""

from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nemo_distloss.distributed.groups import rank_in, resolve, size_of
from nemo_distloss.distributed.sequence import checked_boundaries, local_positions, zigzag_multiple
from nemo_distloss.losses.loss import Batch
from nemo_distloss.losses.sequences import has_boundary_count, packed_boundaries
from nemo_distloss.megatron.moe_padding import routing_without
from nemo_distloss.stored import storable

_NEVER_PER_TOKEN = ("cu_seqlens", "max_seqlen", "ref_log_probs", "negative_mask")


def this_ranks_part(batch: Batch) -> dict[str, Any]:
    """The batch on this rank's device, with its CP slice of every tensor that has a value for each token.

    Unlike Megatron's slicing, this leaves other tensors whole and gives each packed sequence its own zigzag.
    """
    group, part = resolve("auto", "cp"), dict(batch)
    if group is not None:
        keys = ("tokens", "labels", "input_ids")
        tokens = next(batch[key] for key in keys if batch.get(key) is not None)
        (rows, length), ranks = tokens.shape[:2], size_of(group)
        boundaries = packed_boundaries(with_boundary_count(batch))
        if boundaries is not None:
            boundaries = checked_boundaries(boundaries, rows, length, zigzag_multiple(ranks))
        positions = local_positions(length, rank_in(group), ranks, tokens.device, cu_seqlens=boundaries)
        for key, value in batch.items():
            if not isinstance(value, Tensor) or key.startswith(_NEVER_PER_TOKEN):
                continue
            if key == "attention_mask" and value.dim() == 4:
                part[key] = value[:, :, positions]
            elif value.shape[:2] == (rows, length):
                part[key] = value[:, positions]
    device = torch.cuda.current_device()
    return {k: v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for k, v in part.items()}


def with_boundary_count(batch: Batch, original: Batch | None = None) -> Batch:
    """The batch with NeMo's ``cu_seqlens_argmin`` on the host, where ``packed_boundaries`` needs it.

    Counting is a wait, unless ``original`` has the same boundaries, as the data loader gave them.
    """
    boundaries = batch.get("cu_seqlens")
    if boundaries is None or boundaries.is_cpu or has_boundary_count(batch):
        return batch
    source = (original or {}).get("cu_seqlens")
    if source is None or source.shape != boundaries.shape:
        source = boundaries
    return {**batch, "cu_seqlens_argmin": (source >= 0).sum(-1, keepdim=True).cpu()}


@storable
def gpt_forward(model: Any, batch: Batch, **options: Any) -> Any:
    """Call a GPT model on a batch with Megatron's keys. Without an ``attention_mask``, attention is causal."""
    if (boundaries := packed_boundaries(with_boundary_count(batch))) is not None:
        boundaries = boundaries.int()
        longest = int(boundaries.diff().max())
        options["packed_seq_params"] = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=boundaries,
            cu_seqlens_kv=boundaries,
            cu_seqlens_q_padded=boundaries,
            cu_seqlens_kv_padded=boundaries,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )
    inputs = batch.get("tokens"), batch.get("position_ids"), batch.get("attention_mask")
    with routing_without(batch.get("padding_mask"), model):
        return model(*inputs, labels=batch.get("labels"), **options)
