"""Reads the ``moe_*`` fields of a ``TransformerConfig``, with Megatron's meaning."""

import dataclasses
import weakref
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from nemo_distloss._console import warn
from nemo_distloss.megatron.stacks.settings import cuda_graph_setting, cuda_graphs_capture_experts
from nemo_distloss.moe.router import SCORE_FUNCTIONS, TopKRouter

_IMPLEMENTED = {
    "moe_aux_loss_coeff",
    "moe_expert_capacity_factor",
    "moe_ffn_hidden_size",
    "moe_grouped_gemm",
    "moe_input_jitter_eps",
    "moe_layer_freq",
    "moe_layer_recompute",
    "moe_per_layer_logging",
    "moe_router_bias_update_rate",
    "moe_router_enable_expert_bias",
    "moe_router_group_topk",
    "moe_router_load_balancing_type",
    "moe_router_num_groups",
    "moe_router_pre_softmax",
    "moe_router_topk",
    "moe_router_topk_scaling_factor",
    "moe_shared_expert_gate",
    "moe_shared_expert_intermediate_size",
    "moe_z_loss_coeff",
}
# These only choose among Megatron's own kernels, transports and overlaps, and change no result.
_REPLACED = (
    "moe_enable_deepep",
    "moe_flex_dispatcher_backend",
    "moe_flex_dispatcher_num_sms",
    "moe_deepep_num_sms",
    "moe_hybridep_num_sms",
    "moe_hybridep_num_sms_preprocessing",
    "moe_hybridep_num_blocks_permute",
    "moe_hybridep_num_blocks_unpermute",
    "moe_hybridep_pad_uneven_dispatch_inputs",
    "moe_hybridep_routing_map_mode",
    "moe_ncclep_zero_copy",
    "moe_permute_fusion",
    "moe_permute_fusion_into_hybridep",
    "moe_router_fusion",
    "moe_router_aux_loss_fusion",
    "moe_shared_expert_overlap",
    "moe_use_grouped_tensor",
    "moe_use_legacy_grouped_gemm",
)
_BALANCE_TYPES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "moe_router_dtype": (None, "fp32"),
    "moe_router_score_function": SCORE_FUNCTIONS,
    "moe_token_dispatcher_type": ("allgather", "alltoall", "flex"),
    "moe_token_drop_policy": ("probs", "position"),
    "add_bias_linear": (False,),
    "activation_func_clamp_value": (None,),
    "glu_linear_offset": (0.0,),
    "fp8": (None,),
    "fp4": (None,),
    "overlap_moe_expert_parallel_comm": (False,),
    "expert_gtp_weight_remat_size": (1, None),
}


_noted: "weakref.WeakValueDictionary[int, TransformerConfig]" = weakref.WeakValueDictionary()


def _defaults() -> dict[str, Any]:
    fields = dataclasses.fields(TransformerConfig)
    return {f.name: f.default for f in fields if f.name.startswith("moe_") and f.default is not dataclasses.MISSING}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def refused_settings(config: TransformerConfig) -> list[str]:
    """Whatever the layer would otherwise ignore, fields of later Megatron releases included."""
    allowed = {name: (default,) for name, default in _defaults().items()} | _ALLOWED
    refused = [
        f"{name}={getattr(config, name)!r}"
        for name, values in allowed.items()
        if name not in (*_IMPLEMENTED, *_REPLACED) and getattr(config, name, values[0]) not in values
    ]
    if any(kind not in _BALANCE_TYPES for kind in _listed(config.moe_router_load_balancing_type)):
        refused.append(f"moe_router_load_balancing_type={config.moe_router_load_balancing_type!r}")
    if config.activation_func is not (silu if config.gated_linear_unit else gelu):
        name = getattr(config.activation_func, "__name__", config.activation_func)
        refused.append(f"activation_func={name} with gated_linear_unit={config.gated_linear_unit}")
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        refused.append("tensor parallelism with sequence_parallel=False")
    if getattr(config, "mlp_chunks_for_training", 1) > 1 and loss_weights(config):
        refused.append("mlp_chunks_for_training with an auxiliary loss, which would then be each chunk's")
    if cuda_graphs_capture_experts(config):
        refused.append(
            f"{cuda_graph_setting(config)} over more than attention, since a graph cannot hold its host sync"
        )
    return refused


def check_settings(config: TransformerConfig) -> None:
    if config.num_moe_experts is None:
        raise ValueError("moe_spec needs config.num_moe_experts, which is None")
    if refused := refused_settings(config):
        raise ValueError(f"nemo_distloss's MoE layer does not implement {'; '.join(refused)}")


def check_exact_balance(config: TransformerConfig, balance_over_dp: bool) -> None:
    if balance_over_dp:
        raise ValueError("exact_balance pools the whole step over all DP ranks, so leave balance_over_dp out")
    kinds = config.moe_router_load_balancing_type
    if not {"aux_loss", "global_aux_loss"} & set(_listed(kinds)):
        raise ValueError(
            f"exact_balance concerns aux_loss and global_aux_loss, and moe_router_load_balancing_type is {kinds!r}"
        )


def say_what_differs(config: TransformerConfig, dp: int) -> None:
    """Once for all the layers of a config."""
    if id(config) in _noted:
        return
    _noted[id(config)] = config
    defaults = _defaults()
    names = [name for name in _REPLACED if name in defaults and getattr(config, name) not in (defaults[name], False)]
    if config.moe_token_dispatcher_type == "flex":
        names.insert(0, "moe_token_dispatcher_type")
    if names:
        settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
        warn(
            f"In place of {settings}, nemo_distloss's MoE layer runs its own kernels and torch's all-to-all, "
            "with no overlap. The result is the same."
        )
    if dp > 1 and "global_aux_loss" in loss_weights(config):
        warn(f"global_aux_loss gets its true gradient here, where Megatron's own layer gives it 1/DP = 1/{dp} of that.")


def check_optimizer(experts: nn.Module) -> None:
    """Megatron sets ``expert_tp`` as it builds Muon, or another optimizer of matrices, and at no other time."""
    for weight in experts.parameters():
        if getattr(weight, "expert_tp", False) and getattr(weight, "use_muon", True):
            raise ValueError(
                "nemo_distloss's MoE layer does not implement Muon, or any optimizer but adam and sgd: Megatron would "
                "take its stacked 3-D weights for non-matrices, and give them to Adam. Use Megatron's own MoE layer, "
                "or accept Adam for the experts by setting use_muon = False on their fc1 and fc2."
            )


def loss_weights(config: TransformerConfig) -> dict[str, float]:
    """Of the balance losses and ``z_loss``, those that are trained on."""
    kinds = _listed(config.moe_router_load_balancing_type)
    weights = dict(zip(kinds, _listed(config.moe_aux_loss_coeff), strict=True)) | {"z_loss": config.moe_z_loss_coeff}
    return {name: weight for name, weight in weights.items() if weight and name != "none"}


def pooled_losses(config: TransformerConfig) -> list[str]:
    """Those of them that are taken over more than one sequence."""
    return [name for name in loss_weights(config) if name != "seq_aux_loss"] if config.num_moe_experts else []


def routes_by_statistics(config: TransformerConfig) -> bool:
    """Whether a token's experts depend on the other tokens of its micro-batch."""
    kinds = set(_listed(config.moe_router_load_balancing_type))
    by_a_loss = kinds <= set(_BALANCE_TYPES)
    return bool(config.num_moe_experts) and (config.moe_expert_capacity_factor is not None or not by_a_loss)


def trains_on_statistics(config: TransformerConfig) -> bool:
    """Whether a token that is in no loss of the user's still changes the step."""
    is_balanced = loss_weights(config) or config.moe_router_enable_expert_bias
    return routes_by_statistics(config) or bool(config.num_moe_experts and is_balanced)


class MegatronRouter(TopKRouter):
    """Where Megatron's routing differs from the plain router's, each method says how."""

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
            num_groups=config.moe_router_num_groups if config.moe_router_group_topk else None,
            group_topk=config.moe_router_group_topk or None,
        )
        self.groups_add_logits = softmax and not config.moe_router_pre_softmax
        self.has_balance_loss = bool(loss_weights(config).keys() - {"z_loss"})

    def _group_scores(self, logits: Tensor, scores: Tensor) -> Tensor:
        """A softmax that comes after the choice is no part of it."""
        return logits if self.groups_add_logits else scores

    def _balanced(self, logits: Tensor, choices: Tensor) -> Tensor:
        """A balance loss counts the plain top k."""
        return logits.topk(self.k).indices if self.has_balance_loss else choices

    def _capacity(self, factor: float, choices: Tensor, num_experts: int) -> Tensor:
        """A plain ceiling."""
        return (choices.double() / num_experts * factor).ceil().long()

    def _queue(self, weights: Tensor, scores: Tensor) -> Tensor:
        """First and second choices wait in one queue."""
        if self.select_policy == "score":
            return weights.flatten().argsort(descending=True, stable=True)
        return torch.arange(weights.numel(), device=weights.device)
