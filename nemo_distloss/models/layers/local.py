"""The layers that Megatron's local spec lacks without Transformer Engine. They run on any device.

They add context and sequence parallelism, packed sequences and sliding windows, and keep Megatron's checkpoint keys.
Shapes: S positions on this rank, B batch, N heads, D head width.
"""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn
from torch.backends import cuda

from nemo_distloss._storable import storable
from nemo_distloss.distributed.collectives import all_gather, gather
from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.distributed.sequence import local_positions

_RUN_LENGTH = 1024  # short packed sequences share one call, and one mask, up to so many positions


@storable
class Norm:
    """Builds torch's LayerNorm or RMSNorm, marked so that Megatron adds up its gradients under SP."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> Any:
        if config.layernorm_zero_centered_gamma:
            raise ValueError("layernorm_zero_centered_gamma needs Transformer Engine")
        norm = {"LayerNorm": nn.LayerNorm, "RMSNorm": nn.RMSNorm}[config.normalization](hidden_size, eps=eps)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm


@storable
class Attention(nn.Module):
    """Torch's fused attention. Under CP it gathers every rank's keys and values."""

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        pg_collection: object = None,
        layer_number: int = 1,
        **_: object,
    ) -> None:
        super().__init__()
        if config.softmax_type != "vanilla":
            raise ValueError("softmax_type needs Transformer Engine")
        self.groups = Groups.find(pg_collection, needed=("cp",))
        self.causal = attn_mask_type == AttnMaskType.causal
        slides = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        if slides and not self.causal:
            raise ValueError("window_size in an encoder needs Transformer Engine")
        #: How many earlier tokens a token sees, at most. Megatron's -1 is all of them.
        self.reach = config.window_size[0] if slides and config.window_size[0] >= 0 else sys.maxsize
        self.scale = softmax_scale
        self.dropout = config.attention_dropout

    def _visible(
        self, length: int, mask: Tensor | None, cu_seqlens: Tensor | None, device: torch.device
    ) -> Tensor | None:
        """Which keys, in the order in which they were gathered, each local query sees. ``None``: all, or causal."""
        group = self.groups.cp
        if not self.causal:  # [B, 1, 1, S], true at this rank's padding
            return None if mask is None else all_gather(mask.to(torch.uint8), group, dim=3) == 0
        ranks = size_of(group)
        slides = self.reach < length * ranks - 1
        if group is None and cu_seqlens is None and mask is None and not slides:
            return None
        parts = [local_positions(length * ranks, r, ranks, device, cu_seqlens=cu_seqlens) for r in range(ranks)]
        queries = parts[rank_in(group)]
        keys = torch.cat(parts)
        visible = keys <= queries[:, None]
        if slides:
            visible &= keys >= queries[:, None] - self.reach
        if cu_seqlens is not None:  # NeMo's packed batches bring a placeholder for a mask
            first = cu_seqlens[torch.searchsorted(cu_seqlens, queries, right=True) - 1]
            return visible & (keys >= first[:, None])
        return visible if mask is None else visible & ~mask[..., keys]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """``[S, B, N, D]``, or ``[S, N, D]`` if packed, to ``[S, B, N * D]``."""
        if attention_bias is not None:
            raise ValueError("attention_bias needs Transformer Engine")
        if packed_seq_params is not None:
            query = query[:, None]
            key = key[:, None]
            value = value[:, None]
        if len(key) > len(query):  # generation: the one new token needs no mask
            seen = slice(max(0, len(key) - self.reach - 1), None)
            return self._attend(query, key[seen], value[seen], None, is_causal=False)
        if self.groups.cp is not None:
            widths = [key.shape[3], value.shape[3]]  # which differ in latent attention
            key, value = gather(torch.cat([key, value], dim=3), self.groups.cp).split(widths, dim=3)
        if packed_seq_params is not None and self.causal:
            return self._attend_in_runs(query, key, value, packed_seq_params)
        visible = self._visible(len(query), attention_mask, None, query.device)
        return self._attend(query, key, value, visible, is_causal=self.causal and visible is None)

    def _attend_in_runs(self, query: Tensor, key: Tensor, value: Tensor, packed: PackedSeqParams) -> Tensor:
        """Each run of sequences is a packed row of its own, so nothing costs the square of the whole row."""
        cu_seqlens = (packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded).long()
        ends = getattr(packed, "cu_seqlens_on_host", None) or cu_seqlens.tolist()
        ranks = size_of(self.groups.cp)
        runs = _runs(ends)
        sizes = [(ends[last] - ends[first]) // ranks for first, last in runs]
        sizes[-1] += len(query) - sum(sizes)  # padding may follow the last sequence
        keys, values = (each.unflatten(0, (ranks, -1)).split(sizes, dim=1) for each in (key, value))
        parts = []
        for (first, last), queries, its_keys, its_values in zip(runs, query.split(sizes), keys, values, strict=True):
            its_own = cu_seqlens[first : last + 1] - ends[first] if last > first + 1 else None
            visible = self._visible(len(queries), None, its_own, query.device)
            parts.append(
                self._attend(queries, its_keys.flatten(0, 1), its_values.flatten(0, 1), visible, visible is None)
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, is_causal: bool) -> Tensor:
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        repeats = query.shape[1] // key.shape[1]
        # Of a GPU's fused kernels only flash attention takes grouped queries, and the unfused one keeps all the scores.
        call = query, key, value, visible, dropout, is_causal, True
        if repeats > 1 and query.is_cuda and not cuda.can_use_flash_attention(cuda.SDPAParams(*call)):
            key = key.repeat_interleave(repeats, dim=1)
            value = value.repeat_interleave(repeats, dim=1)
        with get_cuda_rng_tracker().fork() if dropout else nullcontext():
            context = nn.functional.scaled_dot_product_attention(
                query,
                key,
                value,
                attn_mask=visible,
                dropout_p=dropout,
                is_causal=is_causal,
                scale=self.scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
        return context.permute(2, 0, 1, 3).flatten(2)


def _runs(cu_seqlens: list[int]) -> list[tuple[int, int]]:
    """Where each run begins and ends, as places in ``cu_seqlens``. It is one long sequence, or several short ones."""
    runs = [(0, 1)]
    for last in range(2, len(cu_seqlens)):
        first, before = runs[-1]
        is_empty = cu_seqlens[before] in (cu_seqlens[first], cu_seqlens[last])  # the run, or this sequence
        if is_empty or cu_seqlens[last] - cu_seqlens[first] <= _RUN_LENGTH:
            runs[-1] = first, last
        else:
            runs.append((before, last))
    return runs
