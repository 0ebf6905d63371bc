"""DeepSeek-V3's experts in a whole model: its routing, its balance loss for each sequence, and replay."""

import logging
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.megatron.harness import (
    BOUNDARIES,
    LENGTH,
    RELEASE,
    VOCABULARY,
    gpt,
    gpt_in_ddp,
    micro_batches,
    packed_text,
    sequences_of,
    since,
    start,
    text,
    trained_on,
)

# isort: split
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import build_module

from nemo_distloss.megatron import model_log_probs, model_routed_experts, moe_spec
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.megatron.weights import fill
from tests import dense, dense_models
from tests.dense import assert_near
from tests.parity import copies, errors, layout_id, whole

DEEPSEEK = {
    "num_moe_experts": 8, "moe_router_topk": 4, "moe_router_num_groups": 4, "moe_router_group_topk": 2,
    "moe_router_score_function": "sigmoid", "moe_router_topk_scaling_factor": 2.5, "moe_router_pre_softmax": True,
    "moe_router_enable_expert_bias": True, "moe_router_bias_update_rate": 1e-12,
    "moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.5,
    "moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True, "moe_shared_expert_overlap": True,
    "moe_token_dispatcher_type": "alltoall",
}  # fmt: skip
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
PER_TOKEN = {"calculate_per_token_loss": True}
ODD = [[0, 3, 4, 16], [0, 16], [0, 9, 16], [0, 5, 6, 11, 16]]


def oddly_packed():
    """As Megatron-LM packs: several rows, and sequences that CP must pad."""
    return text(4) | {"cu_seqlens": torch.tensor([ends + [16] * (17 - len(ends)) for ends in ODD]).int()}


def biased_gpt(config, **options):
    model = gpt(config, **options)
    fill(model, lambda piece: torch.linspace(-0.2, 0.2, 8) if piece.key.endswith("expert_bias") else None)
    return model


def selective(module):
    return {"recompute_granularity": "selective", "recompute_modules": [module]}


def dense_sequence(weights, sequence):
    """Its tokens' losses, its balance losses added up over the layers, and its [positions, layers, k] choices."""
    balance, chosen = [], []

    def experts_of(number, p, hidden):
        x, gate = hidden[0], p["mlp.router.weight"]
        replayed = sequence["routed_experts"][0, :, number] if "routed_experts" in sequence else None
        routed = (p[f"mlp.experts.experts.linear_fc{i}.weight"] for i in (1, 2))
        output, choices = dense_models.deepseek_moe(
            x, gate, *routed, 4, 4, 2, p["mlp.router.expert_bias"], 2.5, replayed
        )
        shared = dense_models.mlp(x, *(p[f"mlp.shared_experts.linear_fc{i}.weight"] for i in (1, 2)))
        balance.append(dense_models.deepseek_balance(x, gate, 4))
        chosen.append(choices)
        return output + shared * (x @ p["mlp.shared_experts.gate_weight"].T).sigmoid()

    logits = dense_models.llama(weights, sequence["tokens"], experts_of=experts_of)[0][..., :VOCABULARY]
    losses = dense.cross_entropy(logits, sequence["labels"], reduction="none") * sequence["loss_mask"]
    return SimpleNamespace(losses=losses, balance=sum(balance), choices=torch.stack(chosen, 1))


def cut(batch, boundaries):
    """For each row, its sequences."""
    return [
        [{key: value[row, None, a:b] for key, value in batch.items()} for a, b in pairwise(ends)]
        for row, ends in enumerate(boundaries)
    ]


def assert_trains_on(results, rows, row_weights=(0.25,) * 4):
    def objective(weights):
        found = [[dense_sequence(weights, sequence) for sequence in row] for row in rows]
        total = sum(each.losses.sum() for row in found for each in row)
        count = sum(sequence["loss_mask"].sum() for row in rows for sequence in row)
        balance = sum(w * each.balance / len(row) for w, row in zip(row_weights, found, strict=True) for each in row)
        return total / count + 0.5 * balance

    assert errors(results[::-1], objective, trained=lambda key: "expert_bias" not in key)[1] < 1e-5


def step(batches, layout):
    return trained_on(batches, build=biased_gpt, **DEEPSEEK | layout)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {}), (2, {"ep": 2, **PER_TOKEN}), (2, {"tp": 2}), (2, {"cp": 2, "ep": 2}), (2, {"pp": 2, **RECOMPUTE})],
    ids=str,
)
def test_each_row_is_a_sequence(megatron_ranks, ranks, layout):
    assert_trains_on(megatron_ranks(ranks, step, micro_batches(text(4)), layout), cut(text(4), [[0, LENGTH]] * 4))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, {"cp": 2, **RECOMPUTE}), (2, {"tp": 2, "ep": 2, "etp": 1, **PER_TOKEN}), (4, {"tp": 2, "cp": 2})],
    ids=str,
)
def test_packed_sequences_are_balanced_apart(megatron_ranks, ranks, layout):
    assert_trains_on(megatron_ranks(ranks, step, packed_text(), layout), cut(text(4), BOUNDARIES))


@pytest.mark.parametrize(
    ("size", "layout"), [(4, {"cp": 2}), (2, {}), (1, {"cp": 2, **PER_TOKEN}), (1, {"tp": 2})], ids=str
)
def test_rows_that_are_joined_and_padded_keep_their_weight(megatron_ranks, size, layout):
    assert_trains_on(megatron_ranks(2, step, micro_batches(oddly_packed(), size), layout), cut(text(4), ODD))


@since(21)
def test_experts_of_multi_token_prediction_do_not_notice_cps_padding(megatron_ranks):
    batches = micro_batches(oddly_packed(), 1)
    alone, split = (whole(megatron_ranks(cp, step, batches, {"cp": cp, "mtp_num_layers": 1}), "grads") for cp in (1, 2))
    for key in alone:
        assert_near(split[key], alone[key], 1e-4)


def pooled_over_dp(batches):
    build = partial(gpt, ours={"balance_over_dp": True})
    return trained_on(batches, build=build, num_moe_experts=4, moe_aux_loss_coeff=0.5, **PER_TOKEN)


def test_only_one_rank_of_a_pool_need_have_a_padding_mask(megatron_ranks):
    first, second = micro_batches(text(4))
    first["padding_mask"] = (torch.arange(LENGTH) >= 9).repeat(2, 1)
    cases = [second, second | {"padding_mask": torch.zeros_like(first["padding_mask"])}]
    one, both = (whole(megatron_ranks(2, pooled_over_dp, [first, each]), "grads") for each in cases)
    torch.testing.assert_close(one, both)


@pytest.mark.parametrize(
    "layout",
    [
        {"cp": 2, "ep": 2, **PER_TOKEN, **selective("moe")},
        {"tp": 2, **selective("mlp")},
        {"pp": 2, **RECOMPUTE},  # where a micro-batch is recomputed after the next one has run
    ],
    ids=layout_id,
)
def test_replay_with_padding(megatron_ranks, layout):
    lengths = torch.tensor([16, 5, 11, 9])
    padding = torch.arange(LENGTH) >= lengths[:, None]
    choices = torch.rand(4, LENGTH, 2, 8).argsort(-1)[..., :4].masked_fill(padding[..., None, None], -1)
    batch = text(4) | {"padding_mask": padding, "routed_experts": choices.short()}
    batch["loss_mask"] &= ~padding
    by_tokens = "calculate_per_token_loss" in layout and RELEASE >= (0, 16)
    row_weights = lengths / lengths.sum() if by_tokens else [0.25] * 4
    rows = cut(batch, [[0, length] for length in lengths.tolist()])
    assert_trains_on(megatron_ranks(2, step, micro_batches(batch), layout), rows, row_weights)


def record(layout):
    core, model = gpt_in_ddp(build=biased_gpt, **DEEPSEEK | layout)
    batches = packed_text()
    recorded = model_routed_experts(model, batches)
    replayed = [batch | {"routed_experts": choices} for batch, choices in zip(batches, recorded, strict=True)]
    others = [batch | {"routed_experts": 7 - batch["routed_experts"]} for batch in replayed]
    live, same, other = (torch.cat(model_log_probs(model, each)) for each in (batches, replayed, others))
    assert torch.equal(live, same)
    assert not torch.equal(live, other)
    return SimpleNamespace(weights=copies([core]), recorded=torch.cat(recorded))


@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2, "ep": 2}, {"pp": 2}], ids=layout_id)
def test_every_rank_records_the_whole_models_choices(megatron_ranks, layout):
    results = megatron_ranks(2, record, layout)
    found = [dense_sequence(whole(results, "weights"), each) for each in sequences_of(text(4), BOUNDARIES)]
    for result in results:
        assert torch.equal(result.recorded.flatten(0, 1).long(), torch.cat([each.choices for each in found]))


def called_directly():
    """By a forward step that is not ours."""
    model, batch = biased_gpt(start(**DEEPSEEK)), text(1)
    ends = torch.tensor([0, 3, 16], dtype=torch.int32)
    packed = PackedSeqParams(qkv_format="thd", cu_seqlens_q=ends, cu_seqlens_kv=ends, max_seqlen_q=13, max_seqlen_kv=13)
    moe_utils.clear_aux_losses_tracker()
    model(batch["tokens"], batch["position_ids"], None, packed_seq_params=packed).sum().backward()
    weights = whole([SimpleNamespace(weights=copies([model]))], "weights")
    expected = sum(dense_sequence(weights, each).balance for each in sequences_of(batch, [ends.tolist()])) / 2
    assert_near(moe_utils.get_moe_layer_wise_logging_tracker()["seq_load_balancing_loss"]["values"].sum(), expected)


def test_the_layer_finds_the_boundaries_itself_and_megatron_logs_the_loss(megatron_ranks):
    megatron_ranks(1, called_directly)


def put_in_later():
    for depth in (1, 7):  # Megatron's log keeps the depth of the first model that it sees
        config = start(**DEEPSEEK, num_layers=depth)
        model, padding = gpt(config), (torch.arange(LENGTH) >= 5)[None]
        layer = model.decoder.layers[-1]
        layer._forward_pre_hooks.clear()
        layer.mlp = build_module(moe_spec(), config=config)
        layer.mlp.set_layer_number(depth)
        choices = torch.arange(4).expand(1, LENGTH, depth, 4)
        gpt_forward(model, text(1) | {"padding_mask": padding, "routed_experts": choices}).sum().backward()
        assert layer.mlp.totals[-8:].tolist() == [5] * 4 + [0] * 4


def test_a_layer_that_is_put_in_later_gets_padding_and_choices(megatron_ranks):
    megatron_ranks(1, put_in_later)


def notes_and_refusals():
    config = start(**DEEPSEEK)
    vars(config).update(moe_token_dispatcher_type="flex", moe_enable_deepep=True)
    with mock.patch.object(logging.getLogger("nemo_distloss"), "warning") as warning:
        gpt(config)
    ((line,), _) = warning.call_args
    assert warning.call_count == 1
    assert "moe_token_dispatcher_type='flex', moe_enable_deepep=True, moe_shared_expert_overlap=True" in line
    batch = text(2) | {"routed_experts": torch.zeros(2, LENGTH, 2, 4).long()}
    with pytest.raises(ValueError, match=r"layers and choices, must have shape \(2, 16, 2, 4\)"):
        model_log_probs(gpt(config), [batch | {"routed_experts": batch["routed_experts"][:, :, :1]}])
    for function in (model_log_probs, model_routed_experts):
        with pytest.raises(ValueError, match="whose experts are moe_spec's"):
            function(gpt(start(num_moe_experts=8), ours=False), [batch])


def test_notes_and_refusals(megatron_ranks):
    megatron_ranks(1, notes_and_refusals)
