"""``HybridModel``, whose CP ranks may hold contiguous parts. Its attention and MLP layers make a dense Llama."""

import pytest

from tests.megatron.harness import (
    BOUNDARIES,
    LENGTH,
    dense_mean,
    layer_spec,
    micro_batches,
    packed_text,
    sequences_of,
    since,
    text,
    trained_on,
)

# isort: split
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.models.layers.local import Norm
from tests.megatron.test_batches import mean_over_sequences
from tests.megatron.test_multi_token import MTP, mtp_means
from tests.parity import assert_exact

pytestmark = since(21)


def hybrid(config, tied):
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    def half(*names):
        parts = {name: getattr(layer_spec(config).submodules, name) for name in names}
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**parts))

    depth = mtp.MultiTokenPredictionLayerSubmodules(
        enorm=Norm, hnorm=Norm, layer_norm=Norm, eh_proj=ColumnParallelLinear
    )
    depths = mtp.MultiTokenPredictionBlockSubmodules([ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=depth)])
    stack = HybridStackSubmodules(
        attention_layer=half("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=half("pre_mlp_layernorm", "mlp", "mlp_bda"),
        mtp_block_spec=ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=depths),
        final_norm=Norm,
    )
    return HybridModel(
        config,
        ModuleSpec(HybridStack, submodules=stack),
        48,
        LENGTH,
        "*-" + "/*-" * (config.mtp_num_layers or 0),
        position_embedding_type="rope",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )


def as_llama(weights):
    """Each pair of layers is one of Llama's."""
    names = {
        ".layers.1.": ".layers.0.",
        "final_norm": "final_layernorm",
        "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    }
    renamed = {}
    for key, value in weights.items():
        depth, inner, key = key.rpartition("mtp_model_layer")
        for old, new in names.items() if inner or not key.startswith("mtp.") else ():
            key = key.replace(old, new)
        renamed[depth + inner + (key.removeprefix(".layers.0") if inner else key)] = value
    return renamed


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
def test_either_split_is_exact(megatron_ranks, layout):
    settings = {"cp": 2, "linear_cp_layout": layout, "build": hybrid, "step": {"fused_head": True}}
    results = megatron_ranks(2, trained_on, micro_batches(text(4)), **settings)
    assert_exact(results, lambda weights: dense_mean(as_llama(weights), sequences_of(text(4))))
    results = megatron_ranks(2, trained_on, packed_text(), MaskedTokenLoss(average="sequence"), **settings)
    assert_exact(results, lambda weights: mean_over_sequences(as_llama(weights)))


def test_multi_token_prediction(megatron_ranks):
    results = megatron_ranks(2, trained_on, packed_text(), cp=2, build=hybrid, step={"fused_head": True}, **MTP)
    sequences = sequences_of(text(4), BOUNDARIES)

    def objective(weights):
        return dense_mean(as_llama(weights), sequences) + 0.3 * mtp_means(as_llama(weights), sequences)[0].sum()

    assert_exact(results, objective)
