"""Takes a micro-batch from the data loader to a Megatron GPT model: device, CP slice and the model's arguments."""

import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from torch import Tensor, nn

from nemo_distloss._checks import check_values
from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.distributed.sequence import checked_boundaries, local_positions, zigzag_multiple
from nemo_distloss.losses.batch import COMMON_FIELDS, Batch, MicroBatch, required
from nemo_distloss.losses.sequences import has_boundary_count, packed_boundaries, positions_held
from nemo_distloss.megatron.instances import pass_inputs_to_mlp, passing_context_mask
from nemo_distloss.megatron.moe import MegatronMoe
from nemo_distloss.megatron.moe_inputs import as_context_mask
from nemo_distloss.megatron.moe_settings import loss_weights
from nemo_distloss.megatron.packing import packing_arguments
from nemo_distloss.megatron.wrappers import MODELS_TAKE_PADDING, forward_takes, groups_of, is_hybrid, language_model
from nemo_distloss.stored import storable


def _tokens(batch: Batch) -> Tensor:
    key = next((key for key in ("tokens", "labels", "input_ids") if batch.get(key) is not None), "tokens")
    return required(batch, key)


def _check_fields(batch: MicroBatch) -> None:
    """At every layout, so that a shape which merely broadcasts is not first noticed under CP."""
    for key, field in {"routed_experts": COMMON_FIELDS["routed_experts"], **batch.fields}.items():
        if field.per != "token" or not isinstance(batch.get(key), Tensor):
            continue
        expected = tuple(_tokens(batch).shape[:2])
        shape = tuple(batch[key].shape)
        if shape[:2] != expected:
            raise ValueError(f"{key!r} is per token, so its shape must begin with {expected}, got {shape}")


def _is_per_token(batch: MicroBatch, key: str) -> bool:
    field = batch.field(key)
    may_be = field is not None and field.per in ("token", "token_or_sequence")
    return may_be and batch[key].shape[:2] == _tokens(batch).shape[:2]


def padded_for_cp(batch: MicroBatch, config: TransformerConfig) -> MicroBatch:
    """A whole packed batch in which the zigzag can cut every sequence. Pretraining data does not pad its documents."""
    groups = batch.groups
    boundaries = packed_boundaries(batch)
    if groups.cp is None or groups.cp_layout != "zigzag" or boundaries is None or batch.get("packed_seq_params"):
        return batch
    multiple = zigzag_multiple(size_of(groups.cp))
    tokens = _tokens(batch)
    lengths = checked_boundaries(boundaries, *tokens.shape[:2]).diff().to(tokens.device)
    if not (lengths % multiple).any():
        return batch
    if groups.pp is not None and not config.variable_seq_lengths:
        raise ValueError(
            f"packed sequences must be padded to multiples of 2 * CP = {multiple}, which changes the row's length. "
            "Under pipeline parallelism that needs variable_seq_lengths, or data that is padded already."
        )
    padding = -lengths % multiple
    padding[-1] += -(lengths + padding).sum() % (multiple * size_of(groups.tp))  # for sequence parallelism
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
        tokens = _tokens(batch)
        rows, length = tokens.shape[:2]
        positions = queries = positions_held(with_boundary_count(batch), rows, length, tokens.device)
        if batch.groups.cp_layout != "zigzag":  # attention still works in the zigzag
            queries = local_positions(length, rank_in(group), size_of(group), tokens.device)
        for key in tensors:
            if key == "attention_mask" and part[key].dim() == 4:
                part[key] = part[key][:, :, queries]
            elif _is_per_token(batch, key):
                part[key] = part[key][:, positions]
    for key in tensors:
        part[key] = part[key].to(torch.cuda.current_device(), non_blocking=True)
    result = MicroBatch(part, batch.groups, batch.fields)
    result.whole = batch
    result.undeclared = known.undeclared
    return result


def with_boundary_count(batch: MicroBatch, original: Batch | None = None) -> MicroBatch:
    """The batch with NeMo's ``cu_seqlens_argmin`` on the host, where ``packed_boundaries`` needs it.

    Counting is a wait, unless ``original`` has the same boundaries, as the data loader gave them.
    """
    boundaries = batch.get("cu_seqlens")
    if boundaries is None or boundaries.is_cpu or has_boundary_count(batch):
        return batch
    source = (original or {}).get("cu_seqlens")
    if source is None or source.shape != boundaries.shape:
        source = boundaries
    return batch.updated({"cu_seqlens_argmin": (source >= 0).sum(-1, keepdim=True).cpu()})


def _padding_for(core: LanguageModule, padding_mask: Tensor, groups: Groups) -> Tensor:
    """Under sequence parallelism only a GPT's first stage splits the mask itself."""
    padding_mask = padding_mask.bool()
    if core.config.sequence_parallel and (is_hybrid(core) or not core.pre_process):
        return padding_mask.chunk(size_of(groups.tp), dim=1)[rank_in(groups.tp)].contiguous()
    return padding_mask


def _has_experts_in_its_depths(core: LanguageModule) -> bool:
    return bool(MODELS_TAKE_PADDING and core.config.num_moe_experts and getattr(core, "mtp_process", False))


def _check_padding_is_harmless(config: TransformerConfig, padding_mask: Tensor) -> None:
    """For Megatron's own MoE layers in a model that takes no ``padding_mask``, as none does before 0.16."""
    if loss_weights(config) or config.moe_expert_capacity_factor or config.moe_router_enable_expert_bias:
        rule = (
            "the model takes no padding_mask, so Megatron's MoE layers would count padding in their auxiliary losses, "
            "capacity or bias. Use moe_spec() or distloss_moe_layers. Otherwise a batch must have no padding"
        )
        check_values(padding_mask == 0, rule, lambda: f"{padding_mask.count_nonzero()} padded positions")
    else:
        warnings.warn("The model takes no padding_mask, so Megatron's MoE layers spend time on padding.", stacklevel=1)


def routing(core: LanguageModule, padding_mask: Tensor | None, choices: Tensor | None) -> AbstractContextManager[None]:
    """Inside the block, our MoE layers route no padding, and replay the choices. The model has no argument for them."""
    mlps = {layer: getattr(layer, "mlp", None) for layer in getattr(getattr(core, "decoder", None), "layers", ())}
    ours = [layer for layer, mlp in mlps.items() if isinstance(mlp, MegatronMoe)]
    for layer in ours:  # which it may have been put into after that was built
        pass_inputs_to_mlp(layer)
    if padding_mask is None and choices is None:
        return nullcontext()
    has_megatrons = any(isinstance(mlp, BaseMoELayer) for mlp in mlps.values())
    if choices is not None and (has_megatrons or is_hybrid(core) or not core.config.num_moe_experts):
        raise ValueError("the batch has routed_experts, which only a GPT whose experts are moe_spec's can replay")
    if has_megatrons and padding_mask is not None:
        _check_padding_is_harmless(core.config, padding_mask)
    if not ours:
        return nullcontext()
    return passing_context_mask(core.decoder, as_context_mask(padding_mask, choices, core.config))


@storable
def gpt_forward(model: nn.Module, batch: Batch, **options: object) -> Any:
    """Call a GPT model on a batch with Megatron's keys. Without an ``attention_mask``, attention is causal."""
    core = language_model(model)
    batch = with_boundary_count(batch if isinstance(batch, MicroBatch) else MicroBatch(batch, groups_of(model)))
    options |= packing_arguments(core, batch)
    padding_mask = batch.get("padding_mask")
    if padding_mask is None and options.get("packed_seq_params") and _has_experts_in_its_depths(core):
        # Given a mask, as under CP, the depths take each sequence's end for padding. So they get one at every layout.
        padding_mask = torch.zeros_like(_tokens(batch), dtype=torch.bool)
    if padding_mask is not None and forward_takes(model, "padding_mask"):
        options["padding_mask"] = _padding_for(core, padding_mask, batch.groups)
        padding_mask = None
    inputs = batch.get("tokens"), batch.get("position_ids"), batch.get("attention_mask")
    with routing(core, padding_mask, batch.get("routed_experts")):
        return model(*inputs, labels=batch.get("labels"), **options)
