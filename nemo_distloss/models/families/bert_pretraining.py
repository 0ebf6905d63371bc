"""BERT with its two pretraining heads."""

from dataclasses import replace

from nemo_distloss.models.families.bert import FAMILY as BERT
from nemo_distloss.models.family import Link, links_of

FAMILY = replace(
    BERT,
    model_class="BertForPreTraining",
    loads=False,
    exported_if={"pooled": False, "bert_binary_head": True},
    extra_files=None,
    unused=(),
    layers=("encoder.layers", "bert.encoder.layer"),
    weights={key: Link((f"bert.{link.names[0]}",)) for key, link in BERT.weights.items()}
    | {"output_layer.bias": Link(("cls.predictions.bias",))}
    | links_of(
        {
            "lm_head.dense.": "cls.predictions.transform.dense",
            "lm_head.layer_norm.": "cls.predictions.transform.LayerNorm",
            "pooler.dense.": "bert.pooler.dense",
            "binary_head.": "cls.seq_relationship",
        },
        bias=True,
    ),
)
