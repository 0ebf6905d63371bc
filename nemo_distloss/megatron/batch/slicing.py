"""Pads a micro-batch for CP, and brings this rank's slice of it to the device."""

import math
from collections.abc import Collection

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.distributed.sequence import checked_cu_seqlens, local_positions, zigzag_multiple
from nemo_distloss.losses.batch import COMMON_FIELDS, Batch, MicroBatch, required
from nemo_distloss.losses.sequences import cu_seqlens_of, has_cu_seqlens_argmin, positions_held
from nemo_distloss.megatron.stacks.pipeline import swaps_directions
from nemo_distloss.megatron.stacks.settings import one_length_setting


def tokens_of(batch: Batch) -> Tensor:
    key = next((key for key in ("tokens", "labels", "input_ids") if batch.get(key) is not None), "tokens")
    return required(batch, key)


def check_per_token(key: str, values: Tensor, batch: Batch) -> None:
    expected = tuple(tokens_of(batch).shape[:2])
    if values.shape[:2] != expected:
        raise ValueError(f"{key!r} is per token, so its shape must begin with {expected}, got {tuple(values.shape)}")


def _check_fields(batch: MicroBatch) -> None:
    """At every layout, so that a shape which merely broadcasts is not first noticed under CP."""
    common = {key: COMMON_FIELDS[key] for key in ("routed_experts", "support_ids")}
    for key, field in {**common, **batch.fields}.items():
        if field.per == "token" and isinstance(batch.get(key), Tensor):
            check_per_token(key, batch[key], batch)


def _is_per_token(batch: MicroBatch, key: str) -> bool:
    field = batch.field(key)
    may_be = field is not None and field.may_be_per_token
    return may_be and batch[key].shape[:2] == tokens_of(batch).shape[:2]


def multiple_for_a_rank(config: TransformerConfig, tp: int) -> int:
    """What the positions of a CP rank are a multiple of. FP8 and FP4 assert theirs of each SP rank's part."""
    if getattr(config, "fp4", None):
        return 64 * tp
    if config.fp8:
        return (32 if config.fp8_recipe == "mxfp8" else 16) * tp
    return math.lcm(16, 2 * tp)


def padded_for_cp(batch: MicroBatch, config: TransformerConfig) -> MicroBatch:
    """A whole packed batch in which the zigzag can cut every sequence. Pretraining data does not pad its documents."""
    groups = batch.groups
    cu_seqlens = cu_seqlens_of(batch)
    if groups.cp is None or groups.cp_layout != "zigzag" or cu_seqlens is None or batch.get("packed_seq_params"):
        return batch
    multiple = zigzag_multiple(size_of(groups.cp))
    tokens = tokens_of(batch)
    lengths = checked_cu_seqlens(cu_seqlens, *tokens.shape[:2]).diff().to(tokens.device)
    if not (lengths % multiple).any():
        return batch
    cause = f"packed sequences must be padded to multiples of 2 * CP = {multiple}, which changes the row's length"
    if swaps_directions(config):
        raise ValueError(
            f"{cause}. Before Megatron-Core 0.21, two pipeline ranks with virtual stages need data that is padded "
            "already."
        )
    if groups.pp is not None and not config.variable_seq_lengths:
        raise ValueError(
            f"{cause}. Under pipeline parallelism that needs variable_seq_lengths, or data that is padded already."
        )
    if setting := one_length_setting(config):
        raise ValueError(f"{cause}, and {setting} needs one length. Switch it off, or use data that is padded already.")
    padding = -lengths % multiple
    padding[-1] += -(lengths + padding).sum() % (size_of(groups.cp) * multiple_for_a_rank(config, size_of(groups.tp)))
    places = torch.arange(tokens.shape[1], device=tokens.device) + (padding.cumsum(0) - padding).repeat_interleave(
        lengths
    )
    ends = nn.functional.pad((lengths + padding).cumsum(0), (1, 0)).int()
    none = torch.zeros_like(tokens, dtype=torch.bool)
    batch = batch.without_undeclared().updated({"cp_padding": none, "positions_before_padding": tokens.shape[1]})
    if batch.get("padding_mask") is None:
        batch = batch.updated({"padding_mask": none})
    padded = {"cu_seqlens_q_padded": ends, "attention_mask": None, "tokens_per_sample": None, "rows_joined": 1}
    for key, value in batch.items():
        field = batch.field(key)
        if field is not None and key not in padded and isinstance(value, Tensor) and _is_per_token(batch, key):
            filled = value.new_full((1, int(ends[-1]), *value.shape[2:]), field.padding)
            padded[key] = filled.index_copy_(1, places, value)
    return batch.updated(padded)


def this_ranks_part(batch: MicroBatch, keys: Collection[str] | None = None) -> MicroBatch:
    """These keys of a whole batch, or all, on this rank's device and with its CP slice of each per-token field.

    Unlike Megatron's slicing, this leaves other tensors whole and gives each packed sequence its own zigzag.
    """
    _check_fields(batch)
    group = batch.groups.cp
    known = batch if group is None else batch.without_undeclared()
    part = {key: known[key] for key in (known if keys is None else keys)}
    tensors = [key for key, value in part.items() if isinstance(value, Tensor)]
    if group is not None and tensors:
        tokens = tokens_of(batch)
        rows, length = tokens.shape[:2]
        positions = queries = positions_held(with_cu_seqlens_argmin(batch), rows, length, tokens.device)
        if batch.groups.cp_layout != "zigzag":  # attention still works in the zigzag
            queries = local_positions(length, rank_in(group), size_of(group), tokens.device)
        for key in tensors:
            if key == "attention_mask" and part[key].dim() == 4:
                part[key] = part[key][:, :, queries]
            elif _is_per_token(batch, key):
                part[key] = part[key][:, positions]
    result = MicroBatch(part, batch.groups, batch.fields).to(torch.cuda.current_device())
    result.whole = batch
    result.undeclared = known.undeclared
    return result


def with_cu_seqlens_argmin(batch: MicroBatch, original: Batch | None = None) -> MicroBatch:
    """The batch with NeMo's ``cu_seqlens_argmin`` on the host, where ``cu_seqlens_of`` needs it.

    Counting synchronises with the GPU, unless ``original`` has the same cu_seqlens, as the data loader gave them.
    """
    cu_seqlens = batch.get("cu_seqlens")
    if cu_seqlens is None or cu_seqlens.is_cpu or has_cu_seqlens_argmin(batch):
        return batch
    source = (original or {}).get("cu_seqlens")
    if source is None or source.shape != cu_seqlens.shape:
        source = cu_seqlens
    return batch.updated({"cu_seqlens_argmin": (source >= 0).sum(-1, keepdim=True).cpu()})
