from nemo_distloss.models.family import CLASSIC, COMMON, TIED, Family, links_of

FAMILY = Family(
    "gpt2",
    "GPT2LMHeadModel",
    fixed=CLASSIC | {"activation_func": "openai_gelu"},
    settings=COMMON | TIED | {"ffn_hidden_size": "n_inner", "layernorm_epsilon": "layer_norm_epsilon"},
    keys=("tie_embeddings",),
    required={"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    inert=(
        *("attn_pdrop", "embd_pdrop", "resid_pdrop", "reorder_and_upcast_attn"),
        *(f"summary_{name}" for name in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")),
    ),
    weights=links_of({"decoder.final_layernorm.": "transformer.ln_f"}, bias=True)
    | links_of(
        {
            "embedding.word_embeddings.": "transformer.wte",
            "embedding.position_embeddings.": "transformer.wpe",
            "output_layer.": "lm_head",
        },
        bias=False,
    ),
    layers=("decoder.layers", "transformer.h"),
    layer_weights=links_of(
        {
            "self_attention.linear_qkv.layer_norm_": "ln_1",
            "self_attention.linear_qkv.": "attn.c_attn",
            "self_attention.linear_proj.": "attn.c_proj",
            "mlp.linear_fc1.layer_norm_": "ln_2",
            "mlp.linear_fc1.": "mlp.c_fc",
            "mlp.linear_fc2.": "mlp.c_proj",
        },
        bias=True,
        transposed=True,
    ),
)
