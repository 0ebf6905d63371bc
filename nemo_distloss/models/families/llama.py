from nemo_distloss.models.family import COMMON, TIED, Family, links_of
from nemo_distloss.models.translations import ROTARY_SCALING

FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    fixed={
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "position_embedding_type": "rope",
        "rotary_percent": 1.0,
        "activation_func": "silu",
    },
    settings=COMMON
    | TIED
    | {
        "ffn_hidden_size": "intermediate_size",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "layernorm_epsilon": "rms_norm_eps",
        "rotary_base": "rope_theta",
    },
    keys=("num_query_groups", "rotary_base", "tie_embeddings", "moe"),
    tied=False,
    required={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    translations=(ROTARY_SCALING,),
    inert=("attention_dropout", "pretraining_tp"),
    weights=links_of(
        {
            "embedding.word_embeddings.": "model.embed_tokens",
            "decoder.final_layernorm.": "model.norm",
            "output_layer.": "lm_head",
        },
        bias=False,
    ),
    layers=("decoder.layers", "model.layers"),
    layer_weights=links_of(
        {
            "self_attention.linear_qkv.layer_norm_": "input_layernorm",
            "self_attention.linear_qkv.": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "self_attention.linear_proj.": "self_attn.o_proj",
            "mlp.linear_fc1.layer_norm_": "post_attention_layernorm",
            "mlp.linear_fc1.": "mlp.gate_proj mlp.up_proj",
            "mlp.linear_fc2.": "mlp.down_proj",
        },
        bias=False,
    ),
)
