from functools import partial
from types import SimpleNamespace

import pytest
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from torch.utils.data import default_collate

from nemo_distloss.megatron.wrappers import language_model
from nemo_distloss.models.specs import moe_layers
from tests import dense_models
from tests.dense import assert_near
from tests.nemo.harness import llama, one_step, run, text_samples
from tests.nemo.test_gpt import PER_TOKEN, SHARDED, PerSequenceModel, distloss, token_mean
from tests.parity import copies, errors, layout_id, whole

EXPERTS = {
    "num_layers": 2,
    "num_moe_experts": 4,
    "moe_aux_loss_coeff": 0.5,
    "moe_z_loss_coeff": 0.1,
    "transformer_layer_spec": moe_layers,
}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
OVER_DP = {"transformer_layer_spec": partial(moe_layers, balance_over_dp=True)}


def pooled_losses(weights):
    """[pools, MoE layers, 2], for pools of two samples."""
    pools = default_collate(text_samples())["tokens"].split(2)
    return torch.stack([torch.stack(dense_models.llama(weights, tokens)[1]) for tokens in pools])


def objective(weights):
    balance, z = pooled_losses(weights).sum(1).mean(0)
    return token_mean(weights) + 0.5 * balance + 0.1 * z


@pytest.mark.parametrize(
    "layout",
    [
        {"mbs": 2, **RECOMPUTE},
        {"dp": 2, "mbs": 2, "moe_shared_expert_intermediate_size": 8},
        {"dp": 2, "ep": 2, "mbs": 2, "ddp": {"average_in_collective": True, **SHARDED}},
        {"dp": 2, "ep": 2, "mbs": 1, **OVER_DP},
        {"dp": 2, "ep": 2, "mbs": 1, **OVER_DP, **PER_TOKEN},
        {"tp": 2, "sp": True, "mbs": 2, "moe_shared_expert_intermediate_size": 8, **PER_TOKEN},
        {"tp": 2, "sp": True, "ep": 2, "etp": 1, "mbs": 2},
        {"tp": 2, "sp": True, "etp": 1, "mbs": 2},
        {"cp": 2, "mbs": 2, "recompute_granularity": "selective", "recompute_modules": ["moe"]},
        {"cp": 2, "ep": 2, "mbs": 2, **PER_TOKEN},
        {"pp": 2, "mbs": 2, "moe_layer_freq": 2},
        {"dp": 2, "ep": 2, "tp": 2, "sp": True, "mbs": 2},
    ],
    ids=lambda layout: layout_id({key: value for key, value in layout.items() if key != "transformer_layer_spec"}),
)
def test_the_objective_is_the_same_at_every_layout(megatron_ranks, layout):
    results = run(megatron_ranks, EXPERTS | layout, distloss)
    assert errors(results, objective)[1] < 1e-5
    logged = results[0].logged
    expected = pooled_losses(whole(results, "weights")).mean((0, 1)).tolist()
    assert [logged["moe/aux_loss"], logged["moe/z_loss"]] == pytest.approx(expected, 1e-5)
    dense_models.llama(whole(results, "weights"), default_collate(text_samples())["tokens"], choices=(choices := []))
    load = torch.stack([layer / layer.sum() for layer in choices])
    assert [logged[f"moe/load_{expert}"] for expert in range(4)] == pytest.approx(load.mean(0).tolist(), abs=1e-6)
    assert (logged["moe/min_load"], logged["moe/dropped"]) == pytest.approx((load.min().item(), 0), abs=1e-6)


def counting_sequences():
    with pytest.warns(UserWarning, match="Add the DistLoss callback"):
        one_step(list, partial(llama, PerSequenceModel), cross_entropy_loss_fusion=False, **EXPERTS, **PER_TOKEN)


def test_without_the_callback_a_count_that_is_not_of_tokens_warns(megatron_ranks):
    megatron_ranks(1, counting_sequences)


def optimizer_state(model):
    """What the optimizer would save, by the name of the state and the key of its weight."""
    optimizer = model.trainer.optimizers[0].mcore_optimizer
    metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
    state = optimizer.sharded_state_dict(
        model.trainer.strategy.megatron_parallel.sharded_state_dict(), metadata=metadata
    )
    entries = SimpleNamespace(sharded_state_dict=lambda: dict(enumerate(nested_values(state))))
    return copies([entries])


def test_the_distributed_optimizer_saves_each_weights_own_state_beside_an_fp32_gate(megatron_ranks):
    """The learning rate is 0, and Adam's first moment after one step is a fixed share of the gradient."""
    layout = EXPERTS | {"dp": 2, "bf16": True, "ddp": {"use_distributed_optimizer": True}}
    results = run(megatron_ranks, layout, distloss, after=optimizer_state)
    state, weights, grads = (whole(results, field) for field in ("extra", "weights", "grads"))
    saved = {key.partition("optimizer.state.")[2].replace("module.", ""): value for key, value in state.items()}
    share = 0.1 / max(1, results[0].logged["grad_norm"])
    assert "decoder.layers.mlp.router.weight" in weights
    for key, weight in weights.items():
        assert torch.equal(saved[f"param.{key}"], weight)
        assert_near(saved[f"exp_avg.{key}"], share * grads[key])


def gate_and_bias(model):
    layer = language_model(model).decoder.layers[0].mlp.layer
    return layer.gate.weight.dtype, layer.experts.fc1.dtype, layer.balancer.expert_bias


def test_bf16_keeps_the_gate_and_megatron_updates_the_bias(megatron_ranks):
    biased = {"moe_aux_loss_coeff": 0.0, "moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    results = run(megatron_ranks, EXPERTS | biased | {"dp": 2, "ep": 2, "bf16": True}, distloss, after=gate_and_bias)
    gate, experts, bias = results[0].extra
    assert (gate, experts, bias.dtype) == (torch.float32, torch.bfloat16, torch.float32)
    assert torch.equal(bias, results[1].extra[2])
    before = whole(results, "weights")["decoder.layers.mlp.router.expert_bias"][0]
    assert (bias - before).abs().tolist() == pytest.approx([1e-3] * 4, 1e-3)
