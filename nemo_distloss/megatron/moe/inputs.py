"""What our MoE layer must know of a micro-batch, and Megatron does not pass to a layer's ``mlp``.

Padding and the choices to replay travel as the decoder's ``context_mask``, which a GPT does not use. Being an argument
of each layer, that is kept with its micro-batch for a layer that is recomputed, and so is ``packed_seq_params``.
"""

from typing import NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_distloss._checks import check_integer, check_shape


class MoeInputs(NamedTuple):
    padding_mask: Tensor | None = None  # [batch, positions]
    routed_experts: Tensor | None = None  # [batch, positions, layers * k]
    packed_seq_params: PackedSeqParams | None = None


def check_routed_experts(routed_experts: Tensor, padding_mask: Tensor | None, config: TransformerConfig) -> None:
    check_integer("routed_experts", routed_experts)
    positions = (routed_experts if padding_mask is None else padding_mask).shape[:2]
    shape = (*positions, config.num_layers, config.moe_router_topk)
    check_shape("routed_experts, of rows, positions, layers and choices,", routed_experts, shape, routed_experts.device)


def as_context_mask(padding_mask: Tensor | None, routed_experts: Tensor | None, config: TransformerConfig) -> Tensor:
    """One tensor, because recomputation keeps nothing else: each position's padding flag, and then its choices."""
    if routed_experts is None:
        assert padding_mask is not None
        return padding_mask.bool()[..., None]
    if getattr(config, "mlp_chunks_for_training", 1) > 1:
        raise ValueError("routed_experts cannot be replayed under mlp_chunks_for_training")
    check_routed_experts(routed_experts, padding_mask, config)
    flags = routed_experts.new_zeros(routed_experts.shape[:2]) if padding_mask is None else padding_mask.bool()
    return torch.cat([flags[..., None].to(routed_experts.dtype), routed_experts.flatten(2)], dim=2)


def from_layer_arguments(context_mask: Tensor | None, packed_seq_params: PackedSeqParams | None) -> MoeInputs:
    if context_mask is None:
        return MoeInputs(packed_seq_params=packed_seq_params)
    replays = context_mask.shape[2] > 1
    return MoeInputs(context_mask[..., 0], context_mask[..., 1:] if replays else None, packed_seq_params)
