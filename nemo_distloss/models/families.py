"""For each family of models: how its settings and weights correspond between transformers and Megatron."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Settings = Mapping[str, Any]  # fields of a Megatron config, with the activation by name


class Link(NamedTuple):
    """One Megatron weight, and the one or more of transformers' that it is made of."""

    names: tuple[str, ...]
    transposed: bool = False  # GPT-2 stores [in, out]
    qkv: bool = False  # Megatron orders the rows by query group: its queries, its key, its value

    def _qkv_rows(self, settings: Settings) -> list[int]:
        groups, width = settings["num_query_groups"], settings["kv_channels"]
        return [settings["num_attention_heads"] // groups * width, width, width]

    def join(self, parts: list[Tensor], settings: Settings) -> Tensor:
        whole = torch.cat([part.t() if self.transposed else part for part in parts])
        if not self.qkv:
            return whole
        groups = settings["num_query_groups"]
        parts = list(whole.split([rows * groups for rows in self._qkv_rows(settings)]))
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    def split(self, whole: Tensor, settings: Settings) -> list[Tensor]:
        if self.qkv:
            by_group = whole.unflatten(0, (settings["num_query_groups"], -1))
            parts = [part.flatten(0, 1) for part in by_group.split(self._qkv_rows(settings), dim=1)]
            parts = parts if len(self.names) == 3 else [torch.cat(parts)]
        else:
            parts = list(whole.chunk(len(self.names)))
        return [part.t() if self.transposed else part for part in parts]


def _modules(pairs: Mapping[str, str], *, bias: bool, transposed: bool = False) -> dict[str, Link]:
    """Links for modules, given as Megatron's prefix and transformers' names, separated by spaces."""
    links = {}
    for ours, theirs in pairs.items():
        for kind in ("weight", "bias") if bias else ("weight",):
            names = tuple(f"{name}.{kind}" for name in theirs.split())
            links[ours + kind] = Link(names, transposed, ours.endswith("linear_qkv."))
    return links


@dataclass(frozen=True)
class Family:
    model_type: str
    model_class: str
    fixed: Settings  # what Megatron's config must say
    settings: Mapping[str, str]  # Megatron's field: transformers'
    weights: Mapping[str, Link]
    layers: tuple[str, str]  # the prefix of the layers in Megatron and in transformers
    layer_weights: Mapping[str, Link]
    required: Settings = field(default_factory=dict)  # what transformers' config must say
    expert_weights: Mapping[str, Link] = field(default_factory=dict)  # with {} for the expert's number

    def links(self, settings: Settings) -> Iterator[tuple[str, tuple[int, ...], Link]]:
        """Every weight's key and index in a Megatron checkpoint, and its link."""
        for key, link in self.weights.items():
            if key != "output_layer.weight" or not settings["share_embeddings_and_output_weights"]:
                yield key, (), link
        for layer in range(settings["num_layers"]):
            experts = [((layer, expert), self.expert_weights) for expert in range(settings.get("num_moe_experts") or 0)]
            for index, weights in [((layer,), self.layer_weights), *experts]:
                for key, link in weights.items():
                    names = tuple(f"{self.layers[1]}.{layer}.{name.format(*index[1:])}" for name in link.names)
                    yield f"{self.layers[0]}.{key}", index, link._replace(names=names)


_TIED = {"share_embeddings_and_output_weights": "tie_word_embeddings"}
_COMMON = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "seq_length": "max_position_embeddings",
}
_CLASSIC = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "add_bias_linear": True,
    "position_embedding_type": "learned_absolute",
}

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    fixed=_CLASSIC | {"activation_func": "openai_gelu"},
    settings=_COMMON | _TIED | {"ffn_hidden_size": "n_inner", "layernorm_epsilon": "layer_norm_epsilon"},
    required={"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    weights=_modules({"decoder.final_layernorm.": "transformer.ln_f"}, bias=True)
    | _modules(
        {
            "embedding.word_embeddings.": "transformer.wte",
            "embedding.position_embeddings.": "transformer.wpe",
            "output_layer.": "lm_head",
        },
        bias=False,
    ),
    layers=("decoder.layers", "transformer.h"),
    layer_weights=_modules(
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

LLAMA = Family(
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
    settings=_COMMON
    | _TIED
    | {
        "ffn_hidden_size": "intermediate_size",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "layernorm_epsilon": "rms_norm_eps",
        "rotary_base": "rope_theta",
    },
    required={"hidden_act": "silu"},
    weights=_modules(
        {
            "embedding.word_embeddings.": "model.embed_tokens",
            "decoder.final_layernorm.": "model.norm",
            "output_layer.": "lm_head",
        },
        bias=False,
    ),
    layers=("decoder.layers", "model.layers"),
    layer_weights=_modules(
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

BERT = Family(
    "bert",
    "BertModel",
    fixed=_CLASSIC | {"activation_func": "gelu"},
    settings=_COMMON
    | {
        "ffn_hidden_size": "intermediate_size",
        "layernorm_epsilon": "layer_norm_eps",
        "num_tokentypes": "type_vocab_size",
    },
    required={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
    weights=_modules({"embedding_norm.": "embeddings.LayerNorm"}, bias=True)
    | _modules(
        {
            "embedding.word_embeddings.": "embeddings.word_embeddings",
            "embedding.position_embeddings.": "embeddings.position_embeddings",
            "embedding.tokentype_embeddings.": "embeddings.token_type_embeddings",
        },
        bias=False,
    ),
    layers=("encoder.layers", "encoder.layer"),
    layer_weights=_modules(
        {
            "self_attention.linear_qkv.": "attention.self.query attention.self.key attention.self.value",
            "self_attention.linear_proj.": "attention.output.dense",
            "post_att_layernorm.": "attention.output.LayerNorm",
            "mlp.linear_fc1.": "intermediate.dense",
            "mlp.linear_fc2.": "output.dense",
            "post_mlp_layernorm.": "output.LayerNorm",
        },
        bias=True,
    ),
)

# The same encoder with its two pretraining heads. It is only ever exported.
BERT_WITH_HEADS = replace(
    BERT,
    model_class="BertForPreTraining",
    layers=("encoder.layers", "bert.encoder.layer"),
    weights={key: Link((f"bert.{link.names[0]}",)) for key, link in BERT.weights.items()}
    | {"output_layer.bias": Link(("cls.predictions.bias",))}
    | _modules(
        {
            "lm_head.dense.": "cls.predictions.transform.dense",
            "lm_head.layer_norm.": "cls.predictions.transform.LayerNorm",
            "pooler.dense.": "bert.pooler.dense",
            "binary_head.": "cls.seq_relationship",
        },
        bias=True,
    ),
)

# Llama with experts in every layer. It too is only ever exported.
MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    fixed={
        **LLAMA.fixed,
        "moe_layer_freq": 1,
        "moe_router_score_function": "softmax",
        "moe_router_pre_softmax": False,
        "moe_router_topk_scaling_factor": None,
        "moe_router_num_groups": None,
        "moe_router_enable_expert_bias": False,
        "moe_shared_expert_intermediate_size": None,
    },
    settings={ours: theirs for ours, theirs in LLAMA.settings.items() if ours != "ffn_hidden_size"}
    | {
        "moe_ffn_hidden_size": "intermediate_size",
        "num_moe_experts": "num_local_experts",
        "moe_router_topk": "num_experts_per_tok",
    },
    layer_weights={key: link for key, link in LLAMA.layer_weights.items() if not key.startswith("mlp.")}
    | _modules({"pre_mlp_layernorm.": "post_attention_layernorm", "mlp.router.": "block_sparse_moe.gate"}, bias=False),
    expert_weights=_modules(
        {
            "mlp.experts.experts.linear_fc1.": "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w3",
            "mlp.experts.experts.linear_fc2.": "block_sparse_moe.experts.{}.w2",
        },
        bias=False,
    ),
)

FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, BERT)}

# Llama 3.1's scaling of the rotary frequencies. NeMo's field: transformers' key.
ROPE_SCALING = {
    "scale_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_max_position_embeddings",
}
