"""Mistral with experts in every layer."""

from dataclasses import replace

from nemo_distloss.models.families.mistral import FAMILY as MISTRAL
from nemo_distloss.models.family import links_of

FAMILY = replace(
    MISTRAL,
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    fixed={
        **MISTRAL.fixed,
        "moe_layer_freq": 1,
        "moe_router_score_function": "softmax",
        "moe_router_pre_softmax": False,
        "moe_router_topk_scaling_factor": None,
        "moe_router_num_groups": None,
        "moe_router_enable_expert_bias": False,
        "moe_shared_expert_intermediate_size": None,
    },
    settings={ours: theirs for ours, theirs in MISTRAL.settings.items() if ours != "ffn_hidden_size"}
    | {
        "moe_ffn_hidden_size": "intermediate_size",
        "num_moe_experts": "num_local_experts",
        "moe_router_topk": "num_experts_per_tok",
    },
    required={**MISTRAL.required, "router_jitter_noise": 0.0},
    inert=(*MISTRAL.inert, "output_router_logits", "router_aux_loss_coef"),
    layer_weights={key: link for key, link in MISTRAL.layer_weights.items() if not key.startswith("mlp.")}
    | links_of({"pre_mlp_layernorm.": "post_attention_layernorm", "mlp.router.": "block_sparse_moe.gate"}, bias=False),
    expert_weights=links_of(
        {
            "mlp.experts.experts.linear_fc1.": "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w3",
            "mlp.experts.experts.linear_fc2.": "block_sparse_moe.experts.{}.w2",
        },
        bias=False,
    ),
)
