"""Reads the ``moe_*`` fields of a ``TransformerConfig``, with Megatron's meaning."""

import dataclasses
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import gelu, silu

from nemo_distloss.moe import TopKRouter

_IMPLEMENTED = {
    "moe_aux_loss_coeff",
    "moe_expert_capacity_factor",
    "moe_ffn_hidden_size",
    "moe_input_jitter_eps",
    "moe_layer_freq",
    "moe_layer_recompute",
    "moe_router_bias_update_rate",
    "moe_router_enable_expert_bias",
    "moe_router_pre_softmax",
    "moe_router_topk",
    "moe_router_topk_scaling_factor",
    "moe_shared_expert_gate",
    "moe_shared_expert_intermediate_size",
    "moe_z_loss_coeff",
}
# These choose among Megatron's own kernels and change no result.
_KERNEL_CHOICES = {"moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion", "moe_router_aux_loss_fusion"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "moe_router_dtype": (None, "fp32"),
    "moe_router_load_balancing_type": ("aux_loss", "none"),
    "moe_router_score_function": ("softmax", "sigmoid"),
    "moe_token_dispatcher_type": ("allgather", "alltoall"),
    "moe_token_drop_policy": ("probs", "position"),
    "add_bias_linear": (False,),
    "activation_func_clamp_value": (None,),
    "glu_linear_offset": (0.0,),
    "fp8": (None,),
    "fp4": (None,),
    "overlap_moe_expert_parallel_comm": (False,),
    "expert_gtp_weight_remat_size": (1, None),
}


def check_settings(config: TransformerConfig) -> None:
    """Refuse by name whatever the layer would otherwise ignore, fields of later Megatron releases included."""
    if config.num_moe_experts is None:
        raise ValueError("moe_spec needs config.num_moe_experts, which is None")
    fields = dataclasses.fields(TransformerConfig)
    allowed = {
        f.name: (f.default,) for f in fields if f.name.startswith("moe_") and f.default is not dataclasses.MISSING
    }
    refused = [
        f"{name}={getattr(config, name)!r}"
        for name, values in (allowed | _ALLOWED).items()
        if name not in _IMPLEMENTED | _KERNEL_CHOICES and getattr(config, name, values[0]) not in values
    ]
    if config.activation_func is not (silu if config.gated_linear_unit else gelu):
        refused.append(f"activation_func={config.activation_func} with gated_linear_unit={config.gated_linear_unit}")
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        refused.append("tensor parallelism with sequence_parallel=False")
    if config.moe_router_enable_expert_bias and balance_weight(config):
        refused.append("moe_router_enable_expert_bias together with moe_aux_loss_coeff")
    if refused:
        raise ValueError(f"nemo_distloss's MoE layer does not implement {'; '.join(refused)}")


def balance_weight(config: TransformerConfig) -> float:
    return config.moe_aux_loss_coeff if config.moe_router_load_balancing_type == "aux_loss" else 0.0


class MegatronRouter(TopKRouter):
    """Megatron's capacity is a plain ceiling, and it seats first and second choices from one queue."""

    def __init__(self, config: TransformerConfig) -> None:
        softmax = config.moe_router_score_function == "softmax"
        super().__init__(
            config.moe_router_topk,
            capacity_factor_train=config.moe_expert_capacity_factor,
            capacity_factor_eval=config.moe_expert_capacity_factor,
            select_policy="score" if config.moe_token_drop_policy == "probs" else "first",
            normalize=not config.moe_router_pre_softmax if softmax else config.moe_router_topk > 1,
            score_function=config.moe_router_score_function,
            scale=config.moe_router_topk_scaling_factor or 1.0,
        )

    def _capacity(self, factor: float, choices: Tensor, num_experts: int) -> Tensor:
        return (choices.double() / num_experts * factor).ceil().long()

    def _queue(self, weights: Tensor, scores: Tensor) -> Tensor:
        if self.select_policy == "score":
            return weights.flatten().argsort(descending=True, stable=True)
        return torch.arange(weights.numel(), device=weights.device)
