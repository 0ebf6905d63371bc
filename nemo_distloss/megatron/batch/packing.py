"""Packed sequences, as each stack's data describes them and as Megatron's models take them."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from nemo_distloss.losses.batch import Batch, MicroBatch, describes_packing
from nemo_distloss.losses.sequences import cu_seqlens_key, cu_seqlens_of
from nemo_distloss.megatron.stacks.model import forward_takes, is_hybrid

_SEQUENCE_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "padding_mask")


class MeanSizes(NamedTuple):
    """Of the micro-batches of a step that was cut anew, on all DP ranks."""

    tokens: float  # that are no padding
    sequences: float


def _joined(cu_seqlens: Tensor) -> Tensor:
    """The cu_seqlens of all the rows in one, without the repeats or -1s that fill each row."""
    lengths = cu_seqlens.diff()
    return torch.nn.functional.pad(lengths[lengths > 0].cumsum(0), (1, 0))[None].to(cu_seqlens.dtype)


def as_one_row(batch: MicroBatch) -> MicroBatch:
    """Models take one packed row. Megatron-LM packs several, each whose ``cu_seqlens`` are as long as the row."""
    key = cu_seqlens_key(batch)
    if key is None or batch[key].dim() != 2 or batch.get("tokens") is None:
        return batch
    rows, length = batch["tokens"].shape[:2]
    cu_seqlens = batch[key]
    if rows == 1 and cu_seqlens.shape[1] <= length:
        return batch
    if len(cu_seqlens) != rows or cu_seqlens[:, 0].any() or (cu_seqlens.amax(1) != length).any():
        ends = cu_seqlens.amax(1).tolist()
        raise ValueError(f"{key} must rise from 0 to {length} in each of the {rows} rows, got the ends {ends}")
    batch = batch.without_undeclared()
    sequences = (cu_seqlens.diff() > 0).sum(1)
    joined: dict[str, Any] = {"attention_mask": None, "tokens_per_sample": length, "rows_joined": rows}
    joined["sequences_in_rows"] = sequences.tolist()
    for name, value in batch.items():
        field = batch.field(name)
        if not isinstance(value, Tensor) or field is None or name == "attention_mask":
            continue
        is_either = field.per in ("token_or_sequence", "token_or_sum")
        if name.endswith("_argmin"):
            joined[name] = None
        elif describes_packing(name):
            joined[name] = _joined(value) if name.startswith("cu_seqlens") else value.max()[None]
        elif value.shape[:2] == (rows, length) and (field.per == "token" or is_either):
            joined[name] = value.flatten(0, 1)[None]
        elif value.shape[:1] == (rows,) and (field.per == "sequence" or (is_either and value.dim() == 1)):
            joined[name] = value.repeat_interleave(sequences, dim=0)  # a row's value is that of its sequences
        elif is_either and value.dim() == 2 and sequences.tolist() == [value.shape[1]] * len(value):
            joined[name] = value.flatten()[None]  # one for each sequence of each row
    return batch.updated(joined)


def run_as_one_row(core: LanguageModule, batch: Batch, run: Callable[[], Any]) -> Any:
    """Between stages, the schedule expects hidden states in the shape of the rows before they were joined."""
    rows = batch.get("rows_joined", 1) if isinstance(batch, MicroBatch) else 1
    if rows > 1 and not core.pre_process:
        core.set_input_tensor(core.decoder.input_tensor.flatten(0, 1)[:, None])
    output = run()
    if rows == 1 or core.post_process:
        return output
    return make_viewless_tensor(output.reshape(-1, rows, output.shape[-1]), output.requires_grad, keep_graph=True)


def _parameters(core: LanguageModule, batch: MicroBatch, cu_seqlens: Tensor) -> PackedSeqParams:
    """A sequence's padding counts as part of it. It comes last, so causal attention shows it to no real token.

    So there are no ``cu_seqlens_q_padded``, which Transformer Engine would compare in each layer, with a host sync.
    """
    cu_seqlens = cu_seqlens.int()
    on_host = cu_seqlens_of(batch.on_host())
    assert on_host is not None
    ends = on_host.tolist()
    longest = max(end - start for start, end in pairwise(ends))
    # Mamba layers restart their state at each sequence only if they are given the total.
    newer = {"total_tokens": ends[-1] if is_hybrid(core) else None, "tokens_per_sample": batch.get("tokens_per_sample")}
    parameters = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        **{name: value for name, value in newer.items() if hasattr(PackedSeqParams, name)},
    )
    parameters.cu_seqlens_on_host = ends  # for our attention
    # For the auxiliary losses of our MoE layer:
    parameters.positions_before_padding = batch.get("positions_before_padding")
    parameters.mean_sizes = batch.get("mean_sizes")
    if counts := batch.get("sequences_in_rows"):
        row = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        parameters.joined_rows = row.to(cu_seqlens.device, non_blocking=True), len(counts)
    return parameters


def _in_both_layouts(core: LanguageModule, batch: MicroBatch) -> Any:
    """What a ``HybridModel`` needs to change between the contiguous layout and the zigzag, from layer to layer."""
    if batch.groups.cp is None or batch.whole is None or not forward_takes(core, "cp_batch"):
        return None
    config = core.config
    if config.linear_cp_layout == config.attention_cp_layout:
        return None
    from megatron.core.context_parallel.utils import get_batches_on_this_cp_rank  # as new as cp_batch

    device = torch.cuda.current_device()
    whole = {key: batch.whole[key].to(device) for key in _SEQUENCE_KEYS if batch.whole.get(key) is not None}
    if (cu_seqlens := cu_seqlens_of(batch)) is not None:
        cu_seqlens = cu_seqlens.int()
        whole |= {"cu_seqlens": cu_seqlens[None], "cu_seqlens_padded": None, "max_seqlen": cu_seqlens.diff().max()}
    return get_batches_on_this_cp_rank(
        whole,
        config.linear_cp_layout,
        dynamic_cp=False,
        cp_group=batch.groups.cp,
        additional_layouts=[config.attention_cp_layout],
        sequence_parallel=config.sequence_parallel,
        tp_group=core.pg_collection.tp,
        tp_cp_group=core.pg_collection.tp_cp,
    )


def packing_arguments(core: LanguageModule, batch: MicroBatch) -> dict[str, Any]:
    """What tells the model where the batch's sequences begin and end. A batch may bring either argument itself."""
    if (layouts := batch.get("cp_batch") or _in_both_layouts(core, batch)) is not None:
        return {"cp_batch": layouts, "packed_seq_params": layouts.get_packed_seq_params()}
    if batch.get("packed_seq_params") is not None:
        parameters = copy.copy(batch["packed_seq_params"])
        tensors = {name: value for name, value in vars(parameters).items() if name.startswith(("cu_", "seq_idx"))}
        device = torch.cuda.current_device()
        vars(parameters).update({name: value.to(device) for name, value in tensors.items() if value is not None})
        return {"packed_seq_params": parameters}
    cu_seqlens = cu_seqlens_of(batch)
    return {} if cu_seqlens is None else {"packed_seq_params": _parameters(core, batch, cu_seqlens)}
