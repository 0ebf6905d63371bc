"""BERT without heads, as the encoder of an embedding model."""

from nemo_distloss.models.family import CLASSIC, COMMON, Family, links_of
from nemo_distloss.models.hub.embedder import Embedder
from nemo_distloss.models.translations import Settings


def _sentence_transformer_files(settings: Settings, max_length: int) -> dict[str, object]:
    return Embedder.of(settings.get("embedder")).files(settings["hidden_size"], max_length)


FAMILY = Family(
    "bert",
    "BertModel",
    fixed=CLASSIC | {"activation_func": "gelu"},
    settings=COMMON
    | {
        "ffn_hidden_size": "intermediate_size",
        "layernorm_epsilon": "layer_norm_eps",
        "num_tokentypes": "type_vocab_size",
    },
    encoder=True,
    exported_if={"pooled": True},
    unused=("cls.", "pooler.", "bert.pooler."),
    extra_files=_sentence_transformer_files,
    required={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
    inert=("attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout"),
    weights=links_of({"embedding_norm.": "embeddings.LayerNorm"}, bias=True)
    | links_of(
        {
            "embedding.word_embeddings.": "embeddings.word_embeddings",
            "embedding.position_embeddings.": "embeddings.position_embeddings",
            "embedding.tokentype_embeddings.": "embeddings.token_type_embeddings",
        },
        bias=False,
    ),
    layers=("encoder.layers", "encoder.layer"),
    layer_weights=links_of(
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
