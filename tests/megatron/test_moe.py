"""Our layer beside Megatron's own: on the same weights, and through each other's checkpoints."""

import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.megatron.harness import VOCABULARY, gpt, gpt_in_ddp, since, start

# isort: split
from megatron.core import dist_checkpointing, optimizer, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values

import nemo_distloss as dl
from nemo_distloss.megatron.moe.settings import check_settings
from nemo_distloss.megatron.weights import fill, initialise
from tests.dense import assert_near, leaf
from tests.parity import copies, layout_id, whole

EXPERTS = {"num_moe_experts": 4, "moe_token_dispatcher_type": "alltoall"}
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SQRT_SOFTPLUS = {"moe_router_score_function": "sqrtsoftplus", "moe_aux_loss_coeff": 0.5}
GROUPED = {"num_moe_experts": 12, "moe_router_topk": 4, "moe_router_num_groups": 4, "moe_router_group_topk": 2}


def same_as_megatron(settings):
    config, found = start(**EXPERTS | settings), []
    hidden, upstream = leaf(torch.randn(12, 2, 16)), torch.randn(12, 2, 16)
    for ours in (True, False):
        model = gpt(config, ours)
        initialise(model, 1, VOCABULARY)
        fill(model, lambda piece: torch.linspace(0, 0.3, piece.shape[0]) if "expert_bias" in piece.key else None)
        layer = model.decoder.layers[0].mlp
        output, bias = layer(hidden)
        output.backward(upstream)
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        found.append((output, hidden.grad, whole([SimpleNamespace(grads=copies([model]))], "grads")))
        hidden.grad = None
        assert bias is None
    for index in (0, 1):
        assert_near(found[0][index], found[1][index])
    assert found[0][2].keys() == found[1][2].keys()
    for key, grad in found[0][2].items():
        assert_near(grad, found[1][2][key])


@pytest.mark.parametrize(
    "settings",
    [
        {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1},
        {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 2.5},
        {"moe_expert_capacity_factor": 0.7, "moe_aux_loss_coeff": 0.5},
        {"moe_router_score_function": "sigmoid", "moe_aux_loss_coeff": 0.5},
        {"moe_shared_expert_intermediate_size": 8, **BIASED},
        {**GROUPED, **BIASED, "moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.5},
        {**GROUPED, "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"], "moe_aux_loss_coeff": [0.5, 0.2]},
        {**GROUPED, "moe_router_topk": 3, "moe_router_pre_softmax": True, "moe_aux_loss_coeff": 0.5},
        {**BIASED, "moe_aux_loss_coeff": 0.5},
        {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.5},
        pytest.param({**SQRT_SOFTPLUS, "moe_router_topk": 1}, marks=since(21)),
        pytest.param({**GROUPED, **BIASED, **SQRT_SOFTPLUS}, marks=since(21)),
        {"gated_linear_unit": False, "activation_func": torch.nn.functional.gelu},
    ],
    ids=layout_id,
)
def test_the_same_as_megatrons_layer(megatron_ranks, settings):
    megatron_ranks(1, same_as_megatron, settings)


def padding_counts_nowhere():
    layer, hidden = gpt(start(**EXPERTS, moe_expert_capacity_factor=0.7)).decoder.layers[0].mlp, torch.randn(9, 2, 16)
    padded = torch.cat([torch.full((3, 2, 16), torch.nan), hidden])
    output = layer(padded, padding_mask=(torch.arange(12) < 3).expand(2, 12))[0]
    assert_near(output, torch.cat([torch.zeros(3, 2, 16), layer(hidden)[0]]))
    for name, value in {
        "moe_router_load_balancing_type": "sinkhorn",
        "moe_apply_probs_on_input": True,
        "add_bias_linear": True,
    }.items():
        with pytest.raises(ValueError, match=f"does not implement .*{name}"):
            gpt(start(**EXPERTS, **{name: value}))
    config = start(**EXPERTS)
    config.external_cuda_graph = True
    with pytest.raises(ValueError, match="does not implement external_cuda_graph over more than attention"):
        check_settings(config)
    config.cuda_graph_modules = config.cuda_graph_scope = "attn"
    check_settings(config)


def test_padding_and_refusals(megatron_ranks):
    megatron_ranks(1, padding_counts_nowhere)


def under_muon():
    layer, hidden = gpt(start(**EXPERTS)).decoder.layers[0].mlp, torch.randn(9, 2, 16)
    weights = list(layer.layer.experts.parameters())
    for weight in weights:
        weight.expert_tp = True
    with pytest.raises(ValueError, match="does not implement Muon"):
        layer(hidden)
    for weight in weights:
        weight.use_muon = False
    assert layer(hidden)[0].shape == hidden.shape


@since(18)
def test_muon_is_refused(megatron_ranks):
    """The Muon that Megatron imports is on no package index, so the test sets the mark that building it would."""
    assert "param.expert_tp = True" in inspect.getsource(optimizer._get_megatron_emerging_optimizer)
    megatron_ranks(1, under_muon)


def saved_by_megatrons_loop():
    """Adam's first moment after one step is a fixed share of the gradient, here a number for each weight."""
    core, model = gpt_in_ddp(**EXPERTS, bf16=True, params_dtype=torch.bfloat16)
    settings = optimizer.OptimizerConfig(lr=0, bf16=True, clip_grad=0, params_dtype=torch.bfloat16)
    adam = optimizer.get_megatron_optimizer(settings, [model])
    for weight in core.parameters():
        weight.main_grad.fill_(weight.dim() + weight.element_size())
    adam.step()
    state = adam.sharded_state_dict(core.sharded_state_dict())
    moments = [each for each in nested_values(state) if ".exp_avg." in getattr(each, "key", "")]
    for name, shape, expected in [("router.weight", (4, 16), 0.6), ("output_layer.weight", (48, 16), 0.4)]:
        moment = next(each.data for each in moments if each.key.endswith(name))
        assert_near(moment, torch.full(shape, expected))


def test_the_optimizer_is_prepared_when_megatrons_loop_asks_for_its_state(megatron_ranks):
    megatron_ranks(1, saved_by_megatrons_loop)


def reload(model, folder):
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), folder, strict="raise_all"))


def through_a_checkpoint(folder, ours_saves, first, then):
    settings = {**EXPERTS, **BIASED, "moe_shared_expert_intermediate_size": 8}
    saved = gpt(start(**settings, **first), ours_saves)
    initialise(saved, 1, VOCABULARY)
    dist_checkpointing.save(saved.sharded_state_dict(), folder)
    before = copies([saved])
    loaded = gpt(start(**settings, **then), not ours_saves)
    reload(loaded, folder)
    return SimpleNamespace(saved=before, loaded=copies([loaded]))


@pytest.mark.parametrize("ours_saves", [True, False])
@pytest.mark.parametrize(("first", "then"), [({"ep": 2}, {"tp": 2}), ({"tp": 2}, {"pp": 2})], ids=layout_id)
def test_either_layer_loads_the_others_checkpoint_at_another_layout(megatron_ranks, tmp_path, ours_saves, first, then):
    results = megatron_ranks(2, through_a_checkpoint, str(tmp_path), ours_saves, first, then)
    torch.testing.assert_close(whole(results, "loaded"), whole(results, "saved"), rtol=0, atol=0)


def embeddings_reshard(folder):
    def modules(tp, weight):
        start(tp=tp)
        kinds = {"rows": dl.VocabParallelEmbedding1D, "columns": dl.Embedding1D}
        found = torch.nn.ModuleDict({name: kind(7, 5, weight=weight) for name, kind in kinds.items()})
        found.sharded_state_dict = lambda: {
            k: v for name in kinds for k, v in found[name].sharded_state_dict(f"{name}.").items()
        }
        return found

    table = torch.arange(35.0).view(7, 5)
    for first, then in [(2, 1), (1, 2)]:
        (path := folder / str(first)).mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(modules(first, table).sharded_state_dict(), str(path))
        loaded = modules(then, table * 0)
        reload(loaded, str(path))
        assert parallel_state.get_tensor_model_parallel_world_size() == then
        assert all(torch.equal(module(torch.arange(7)), table) for module in loaded.values())


def test_embeddings_reshard(megatron_ranks, tmp_path):
    megatron_ranks(2, embeddings_reshard, tmp_path)
