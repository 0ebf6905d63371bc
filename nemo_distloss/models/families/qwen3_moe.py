"""Qwen3 with experts in every layer."""

from dataclasses import replace

from nemo_distloss.models.families.mixtral import FAMILY as MIXTRAL
from nemo_distloss.models.families.qwen3 import FAMILY as QWEN3
from nemo_distloss.models.family import links_of
from nemo_distloss.models.translations import NORMALISED_TOP_K, OPTIONAL_WINDOW, ROTARY_SCALING

FAMILY = replace(
    QWEN3,
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    fixed={name: value for name, value in {**MIXTRAL.fixed, **QWEN3.fixed}.items() if name != "moe_router_pre_softmax"},
    settings={**MIXTRAL.settings, "moe_ffn_hidden_size": "moe_intermediate_size", "num_moe_experts": "num_experts"},
    required={**QWEN3.required, "decoder_sparse_step": 1, "mlp_only_layers": []},
    translations=(ROTARY_SCALING, OPTIONAL_WINDOW, NORMALISED_TOP_K),
    inert=(*MIXTRAL.inert, "intermediate_size"),
    layer_weights={key: link for key, link in QWEN3.layer_weights.items() if not key.startswith("mlp.")}
    | links_of({"pre_mlp_layernorm.": "post_attention_layernorm", "mlp.router.": "mlp.gate"}, bias=False),
    expert_weights=links_of(
        {
            "mlp.experts.experts.linear_fc1.": "mlp.experts.{}.gate_proj mlp.experts.{}.up_proj",
            "mlp.experts.experts.linear_fc2.": "mlp.experts.{}.down_proj",
        },
        bias=False,
    ),
)
