from functools import partial
from types import SimpleNamespace

import pytest
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from nemo.collections.llm import DeepSeekModel, DeepSeekV3Config
from torch.utils.data import default_collate

from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.models.layers.specs import moe_layers
from tests import dense_models
from tests.dense import assert_near
from tests.nemo.harness import llama, run, text_samples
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


@pytest.mark.parametrize(
    "layout", [{"dp": 2, "ep": 2, **PER_TOKEN}, {"pp": 2, "vp": 2, "num_layers": 4}], ids=layout_id
)
def test_exact_balance(megatron_ranks, layout):
    def whole_batch(weights):
        balance, z = sum(dense_models.llama(weights, default_collate(text_samples())["tokens"])[1])
        return token_mean(weights) + 0.5 * balance + 0.1 * z

    exact = {"transformer_layer_spec": partial(moe_layers, exact_balance=True)}
    assert errors(run(megatron_ranks, EXPERTS | exact | layout, distloss), whole_batch)[1] < 1e-5


DEEPSEEK = {
    "num_layers": 2, "num_query_groups": 4, "kv_channels": 4, "moe_layer_freq": [0, 1], "num_moe_experts": 16,
    "moe_ffn_hidden_size": 8, "moe_shared_expert_intermediate_size": 8, "moe_aux_loss_coeff": 0.5,
    "q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 4, "qk_pos_emb_head_dim": 4, "v_head_dim": 6,
    "bf16": False, "params_dtype": torch.float32, "gradient_accumulation_fusion": False, "moe_grouped_gemm": False,
    "transformer_layer_spec": moe_layers,
}  # fmt: skip


def deepseek():
    return llama(DeepSeekModel, DeepSeekV3Config, **DEEPSEEK)


@pytest.fixture(scope="module")
def deepseek_alone(megatron_ranks):
    megatron_ranks.restart()  # NeMo cannot train this model in a process that has trained a GPTModel
    return run(megatron_ranks, {"mbs": 4}, distloss, deepseek)


@pytest.mark.parametrize("layout", [{"cp": 2, "ep": 2}, {"pp": 2}], ids=layout_id)
def test_nemos_deepseek_with_latent_attention_agrees_with_one_rank(megatron_ranks, deepseek_alone, layout):
    results = run(megatron_ranks, layout, distloss, deepseek)
    grads = whole(results, "grads")
    for key, expected in whole(deepseek_alone, "grads").items():
        assert_near(grads[key], expected, 1e-4)
    assert results[0].logged["moe/seq_aux_loss"] == pytest.approx(deepseek_alone[0].logged["moe/seq_aux_loss"], 1e-5)


def test_latent_attention_under_tp_is_refused():
    with pytest.raises(ValueError, match="multi_latent_attention under tensor parallelism"):
        moe_layers(SimpleNamespace(**DEEPSEEK, fp16=False, multi_latent_attention=True, tensor_model_parallel_size=2))


def test_choices_are_replayed_under_nemos_own_steps(megatron_ranks):
    choices = torch.tensor([[0, 1], [0, 3]]).expand(16, 2, 2)
    samples = [sample | {"routed_experts": choices} for sample in text_samples()]
    layout = EXPERTS | RECOMPUTE | {"cp": 2, "mbs": 2, "moe_router_load_balancing_type": "global_aux_loss"}
    logged = run(megatron_ranks, layout, distloss, samples=samples)[0].logged
    assert 0.5 < logged["moe/global_aux_loss"] < 2
    assert [logged[f"moe/load_{expert}"] for expert in range(4)] == [0.5, 0.25, 0, 0.25]


def test_without_the_callback_a_count_of_sequences_does_not_inflate_the_balance_loss(megatron_ranks):
    settings = {**EXPERTS, **PER_TOKEN}
    alone = run(megatron_ranks, settings, list, partial(llama, PerSequenceModel))
    driven = run(megatron_ranks, settings, distloss, partial(llama, PerSequenceModel))
    torch.testing.assert_close(whole(alone, "grads"), whole(driven, "grads"))


def test_padding_is_not_routed_under_nemos_own_steps(megatron_ranks):
    padding = torch.arange(16) >= 8
    grads = []
    for token in (0, 5):
        samples = [sample | {"padding_mask": padding} for sample in text_samples()]
        for sample in samples:
            sample.update(tokens=sample["tokens"].masked_fill(padding, token), loss_mask=sample["loss_mask"] * ~padding)
        grads.append(whole(run(megatron_ranks, EXPERTS | {"mbs": 2}, distloss, samples=samples), "grads"))
    torch.testing.assert_close(*grads)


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
