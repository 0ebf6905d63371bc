from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer.enums import AttnMaskType
from nemo.collections import llm
from nemo.collections.llm.bert import loss as stock
from nemo.lightning import MegatronStrategy
from torch.utils.data import default_collate

import nemo_distloss as dl
from nemo_distloss import cpu
from nemo_distloss.cpu.bert import _second_import
from nemo_distloss.megatron import FusedHead
from nemo_distloss.models.layers.encoder import EncoderConfig, EncoderModel, encoder_block
from nemo_distloss.models.layers.local import Norm
from nemo_distloss.models.layers.specs import gpt_layers
from nemo_distloss.nemo.agreement import check_settings_agree
from nemo_distloss.nemo.selection import select
from tests import dense, dense_models
from tests.dense import assert_near, leaf
from tests.megatron.harness import start
from tests.nemo.harness import LENGTH, VOCABULARY, llama, run, text_samples
from tests.parity import assert_exact, layout_id
from tests.schedules import SCHEDULES

IN_BATCH = "BERTInBatchExclusiveHardNegativesRankingLoss"


def encoder(**settings):
    sizes = {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "seq_length": LENGTH}
    plain = {
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "batch_p2p_comm": False,
        "make_vocab_size_divisible_by": 8,
    }
    return EncoderModel(EncoderConfig(transformer_layer_spec=encoder_block, **sizes, **plain, **settings))


def sentence_pairs():
    orders, lengths = [0, -1, 1, 1, -1, -1, 0, -1], [16, 9, 12, 3, 16, 7, 14, 11]
    return [
        {"text": s["tokens"], "labels": s["labels"], "loss_mask": s["loss_mask"] * (s["position_ids"] < n),
         "types": s["position_ids"] // 9, "padding_mask": (s["position_ids"] < n).long(), "is_random": order}
        for s, order, n in zip(text_samples(), orders, lengths, strict=True)
    ]  # fmt: skip


def own_loss(**head):
    return [dl.DistLoss(fused_head=True, **head)]


@pytest.mark.parametrize(
    "layout",
    [
        {"mbs": 8},
        {"dp": 2, "calculate_per_token_loss": True},
        {"tp": 2},
        {"pp": 2, "mbs": 2},
        {"cp": 2},
        {"tp": 2, "cp": 2},
    ],
    ids=layout_id,
)
@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
def test_bert_divides_each_term_by_its_own_count(megatron_ranks, layout, head):
    def expected(weights):
        batch = default_collate(sentence_pairs())
        _, logits, orders = dense_models.bert(weights, batch["text"], batch["padding_mask"], batch["types"])
        tokens = dense.cross_entropy(logits[..., :VOCABULARY], batch["labels"], token_weights=batch["loss_mask"])
        return tokens + F.cross_entropy(orders, batch["is_random"], ignore_index=-1)

    results = run(megatron_ranks, layout, partial(own_loss, **head), encoder, sentence_pairs())
    assert_exact(results, expected)
    assert {"lm_loss", "sop_loss", "sop_accuracy"} <= set(results[0].logged)


def nemos_own_bert():
    """Its forward masks the logits past the tokenizer's vocabulary."""
    config = start(
        normalization="LayerNorm", add_bias_linear=True, gated_linear_unit=False, tp=2, sequence_parallel=False
    )
    config.add_lm_head = True
    tokenizer, batch = SimpleNamespace(vocab_size=VOCABULARY), default_collate(sentence_pairs())
    bert = _second_import().MCoreBertModelWrapperWithPostLNSupport
    with pytest.MonkeyPatch.context() as patch:  # what would ask for Transformer Engine or Apex
        patch.setattr(bert, "_sanity_check_attention_and_get_attn_mask_dimension", lambda _: "b11s")
        patch.setattr("megatron.core.models.bert.bert_lm_head.LNImpl", Norm)
        model = bert("huggingface", True, tokenizer, config, 2, encoder_block(config, 0), 48, LENGTH)
    inputs = batch["text"], batch["padding_mask"], batch["types"], batch["labels"]
    plain = model(*inputs)["lm_loss"][batch["loss_mask"] > 0].mean()
    with FusedHead().on(model):
        head = model(*inputs)["lm_loss"]
    fused = head.cross_entropy(batch["labels"], token_weights=batch["loss_mask"])
    assert head.hidden.shape == (8, LENGTH, 16)
    assert model.tokenizer is tokenizer
    assert_near(fused, plain)
    assert_near(*(torch.autograd.grad(loss, model.embedding.word_embeddings.weight)[0] for loss in (fused, plain)))


def test_the_head_of_nemos_own_bert_is_fused(megatron_ranks):
    megatron_ranks(2, nemos_own_bert)


def triplets():
    draw = torch.Generator().manual_seed(2)
    ids, lengths = (
        torch.randint(VOCABULARY, (8, 3, LENGTH), generator=draw),
        torch.randint(2, 17, (8, 3, 1), generator=draw),
    )
    return list(zip(ids, (torch.arange(LENGTH) < lengths).long(), strict=True))


def collate(samples):
    ids, mask = (torch.cat(column) for column in zip(*samples, strict=True))
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}


def ranking(name, **options):
    return [dl.DistLoss(getattr(dl, name)(scale=5, **options))]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (IN_BATCH, {"dp": 2, "mbs": 2}),
        (IN_BATCH, {"dp": 2, "tp": 2, "mbs": 2}),
        (IN_BATCH, {"dp": 2, "cp": 2, "mbs": 2, "calculate_per_token_loss": True}),
        (IN_BATCH, {"pp": 2, "mbs": 4}),
        ("HardNegativeRankingLoss", {"cp": 2, "mbs": 4}),
    ],
    ids=lambda value: layout_id(value) if isinstance(value, dict) else value[:11],
)
def test_ranking_with_pools_of_four(megatron_ranks, name, layout):
    def expected(weights):
        ids, mask, types = collate(triplets()).values()
        pooled = (dense_models.bert(weights, ids, mask, types)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        q, p, n = F.normalize(pooled, dim=-1).view(2, 4, 3, -1).unbind(2)
        positives = q @ p.mT if name == IN_BATCH else (q * p).sum(-1, keepdim=True)
        scores = 5 * torch.cat([positives, (q * n).sum(-1, keepdim=True)], -1).flatten(0, 1)
        return F.cross_entropy(scores, torch.arange(8) % 4 * (name == IN_BATCH))

    callbacks = partial(ranking, name, **({"global_in_batch_negatives": True} if name == IN_BATCH else {}))
    options = {
        "collate": collate,
        "pooled": True,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
    }
    assert_exact(run(megatron_ranks, layout, callbacks, encoder, triplets(), **options), expected)


def bidirectional_layers(config, vp_stage=None):
    block = gpt_layers(config, vp_stage)
    for layer in block.layer_specs:
        layer.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.padding
    return block


def with_masked_negatives(samples):
    batch = collate(samples) | {"negative_mask": torch.zeros(len(samples), 1, dtype=torch.bool)}
    return batch | {"position_ids": torch.arange(LENGTH).expand_as(batch["input_ids"])}


class EmbeddingModel(llm.LlamaEmbeddingModel):
    """NeMo's own cannot be made in a process that has made a GPTModel, as it lacks one of that class's arguments."""

    def __init__(self, config, optim=None, tokenizer=None, model_transform=None, model_context_managers=()):
        super().__init__(config, optim, tokenizer, model_transform)


def test_nemos_embedding_model_is_counted_and_keeps_its_keys(megatron_ranks):
    """It switches post_process off on the last stage."""
    megatron_ranks.restart()  # NeMo cannot train it in a process that has trained a GPTModel
    settings = {"transformer_layer_spec": bidirectional_layers, "apply_rope_fusion": False, "num_hard_negatives": 1}
    model = partial(llama, EmbeddingModel, llm.Llama32EmbeddingConfig1B, bias_activation_fusion=False, **settings)
    (result,) = run(megatron_ranks, {}, own_loss, model, triplets(), collate=with_masked_negatives)
    assert result.loss == 0  # only the positive is left
    assert result.logged["tokens"] == 8 * 3 * LENGTH


def value_and_gradient(loss, batch, make_output, *tensors):
    inputs = [leaf(tensor) for tensor in tensors]
    value, *_, report = loss.forward(dict(batch), make_output(*inputs))
    return loss.reduce([report]), value, *torch.autograd.grad(value, inputs, materialize_grads=True)


def same_as_nemo():
    cpu.enable()
    parallel_state.initialize_model_parallel()
    rows = F.normalize(torch.randn(20, 8), dim=-1)
    batch = {"loss_mask": (torch.rand(4, 6) < 0.5).float(), "is_random": torch.tensor([0, -1, 1, 1])}

    def bert_output(tokens, orders):
        return {"lm_loss": tokens, "binary_logits": orders, "loss_mask": batch["loss_mask"]}

    bert_inputs = batch, bert_output, torch.rand(4, 6), torch.randn(4, 2)
    for theirs, inputs in [
        (stock.BERTLossReduction(), bert_inputs),
        (stock.BERTLossReduction(add_sop_loss=False), bert_inputs),
        (stock.HardNegativeRankingLoss(False, True, 3, 7, 0.1), ({}, torch.clone, rows)),
        (getattr(stock, IN_BATCH)(False, True, 2, 7, 0.1), ({}, torch.clone, rows)),
    ]:
        for ours, expected in zip(
            *(value_and_gradient(loss, *inputs) for loss in (select(theirs, {}), theirs)), strict=True
        ):
            assert_near(ours, expected)
    clamping = getattr(dl, IN_BATCH)(clamp_scores=True), getattr(stock, IN_BATCH)()
    for ours, expected in zip(
        *(value_and_gradient(loss, {}, torch.clone, rows[:18] * 2) for loss in clamping), strict=True
    ):
        assert_near(ours, expected)
    assert_near(
        dl.losses.masked_token_with_zero(bert_inputs[2], batch["loss_mask"]),
        stock.masked_token_with_zero(bert_inputs[2], batch["loss_mask"]),
    )
    orders = bert_inputs[3], batch["is_random"]
    assert_near(dl.losses.sentence_order_prediction_loss(*orders), stock.sentence_order_prediction_loss(*orders))


def test_the_same_as_nemo_where_nemo_is_right(megatron_ranks):
    megatron_ranks(1, same_as_nemo)


def gathered_gradient():
    parallel_state.initialize_model_parallel()
    torch.manual_seed(dist.get_rank())
    rows = F.normalize(torch.randn(6, 8), dim=-1)
    local, true, theirs = (
        value_and_gradient(
            getattr(module, IN_BATCH)(global_in_batch_negatives=True, backprop_type=kind), {}, torch.clone, rows
        )
        for module, kind in [(dl, "local"), (dl, "global"), (stock, "local")]
    )
    assert_near(local[0], theirs[0])
    assert_near(local[2], true[2])
    assert_near(local[2], 2 * theirs[2])
    losses = [torch.tensor(float(dist.get_rank())), torch.tensor([3.0])]
    assert dl.losses.average_losses_across_data_parallel_group(losses).tolist() == [0.5, 3]


def test_nemos_local_gradient_is_one_dp_th_of_ours(megatron_ranks):
    megatron_ranks(2, gathered_gradient)


def sliced_pooling():
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    with pytest.raises(ValueError, match="pools one rank's slice"):
        dl.HardNegativeRankingLoss().forward({}, torch.randn(3, 4))


def test_pooling_one_slice_is_refused(megatron_ranks):
    megatron_ranks(2, sliced_pooling)


@pytest.mark.parametrize(
    ("options", "negatives_in_data", "message"),
    [
        ({}, 4, "num_hard_negatives=1, but model.config has num_hard_negatives=4"),
        ({"num_hard_negatives": 4}, 2, "num_hard_negatives=4, but data.dataset_kwargs has num_hard_negatives=2"),
        ({"num_hard_negatives": 4, "scale": 20}, 4, "scale=20, but model.config has ce_loss_scale=50"),
        ({"num_hard_negatives": 4}, 4, None),
    ],
)
def test_a_ranking_loss_must_agree_with_the_model_and_the_data(options, negatives_in_data, message):
    callback = dl.DistLoss(dl.HardNegativeRankingLoss(**options))
    data = SimpleNamespace(dataset_kwargs={"num_hard_negatives": negatives_in_data})
    trainer = SimpleNamespace(strategy=MegatronStrategy(), datamodule=data)
    with pytest.raises(ValueError, match=message) if message else nullcontext():
        callback.setup(trainer, SimpleNamespace(config=llm.Llama32EmbeddingConfig1B(apply_rope_fusion=False)), "fit")
        assert callback.formula.num_hard_negatives == 4


def test_a_ranking_loss_must_agree_with_a_datasets_default():
    loader = SimpleNamespace(dataset=SimpleNamespace(num_hard_negatives=1))
    trainer = SimpleNamespace(datamodule=SimpleNamespace(dataset_kwargs={}), train_dataloader=loader)
    with pytest.raises(ValueError, match="num_hard_negatives=4, but the dataset has num_hard_negatives=1"):
        check_settings_agree(dl.losses.RankingLoss(4), trainer, SimpleNamespace())
