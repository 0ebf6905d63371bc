"""Each stack's batches: who reads them, how they are packed and padded, and the dataset that they come from."""

from functools import partial

import pytest
import torch

from tests.megatron.harness import (
    BOUNDARIES,
    LENGTH,
    RELEASE,
    dense_mean,
    dense_token_losses,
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
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams

from nemo_distloss import Head
from nemo_distloss.losses import BlendLoss, MaskedTokenLoss, sequence_sums
from nemo_distloss.losses.batch import MicroBatch
from nemo_distloss.megatron import ForwardStep
from nemo_distloss.megatron.batch.packing import as_one_row
from nemo_distloss.megatron.batch.slicing import padded_for_cp
from tests.dense import assert_near
from tests.parity import assert_exact, layout_id, whole

SEQUENCES = sequences_of(text(4), BOUNDARIES)


def spelt(padded, unpadded=None, flat=False):
    """The packed rows under other keys. Without its padding, each sequence is one token shorter."""
    batches = packed_text()
    for batch in batches:
        ends = batch.pop("cu_seqlens")[0 if flat else slice(None)]
        batch[padded] = ends
        if unpadded:
            batch[unpadded] = ends - torch.arange(ends.shape[-1], dtype=torch.int32)
    return batches


def as_megatron_lm_packs(rows=2, **more):
    filled = [ends + [LENGTH] * (LENGTH + 1 - len(ends)) for ends in BOUNDARIES]
    packing = {"cu_seqlens": torch.tensor(filled, dtype=torch.int32), "max_seqlen": torch.tensor([12, 16, 8, 4])}
    return micro_batches(text(4) | packing | more, rows)


def on_the_first_tp_rank():
    return parallel_state.get_tensor_model_parallel_rank() == 0


def mean_over_sequences(weights):
    counted = [sequence for sequence in SEQUENCES if sequence["loss_mask"].any()]
    return sum(dense_mean(weights, [sequence]) for sequence in counted) / len(counted)


@pytest.mark.parametrize(
    ("batches", "layout"),
    [
        (spelt("cu_seqlens_q"), {}),
        (spelt("cu_seqlens_q_padded", "cu_seqlens_q", flat=True), {"cp": 2}),
        (spelt("cu_seqlens_padded", "cu_seqlens"), {"cp": 2}),
        (as_megatron_lm_packs(), {"cp": 2}),
        (as_megatron_lm_packs(), {"pp": 2, "deallocate_pipeline_outputs": True}),
        (as_megatron_lm_packs(1), {"tp": 2, "reads": on_the_first_tp_rank}),
        (spelt("cu_seqlens_q"), {"step": {"get_batch": next}}),
    ],
    ids=["Bridge", "Bridge, padded", "Megatron-LM, padded", "two rows", "two rows, pp", "one reader", "own get_batch"],
)
def test_packed_sequences_never_meet(megatron_ranks, batches, layout):
    results = megatron_ranks(2, trained_on, batches, MaskedTokenLoss(average="sequence"), **layout)[::-1]
    assert_exact(results, mean_over_sequences)


UNEVEN = [[0, 5, 16], [0, 16], [0, 1, 10, 16], [0, 7, 8, 15, 16]]


def uneven_documents():
    filled = torch.tensor([ends + [LENGTH] * (LENGTH + 1 - len(ends)) for ends in UNEVEN], dtype=torch.int32)
    return as_megatron_lm_packs(cu_seqlens=filled, dataset_id=TOKEN_IDS.short())


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "reads": on_the_first_tp_rank},
        {"pp": 2, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"},
    ],
    ids=layout_id,
)
def test_documents_are_padded_for_the_zigzag(megatron_ranks, layout):
    results = megatron_ranks(4, trained_on, uneven_documents(), BlendLoss(datasets=3), cp=2, **layout)[::-1]
    assert_exact(results, lambda weights: dense_mean(weights, sequences_of(text(4), UNEVEN)))


def padding_in_a_pipeline():
    _, model = gpt_in_ddp(cp=2, pp=2)
    with pytest.raises(ValueError, match="needs variable_seq_lengths, or data that is padded already"):
        ForwardStep(num_microbatches=1)(iter(uneven_documents()), model)


def test_a_pipeline_of_fixed_shapes_cannot_pad(megatron_ranks):
    megatron_ranks(4, padding_in_a_pipeline)


def test_a_batch_may_bring_its_packed_seq_params():
    parameters = PackedSeqParams(cu_seqlens_q=torch.tensor([0, 1, 3]), cu_seqlens_q_padded=torch.tensor([0, 2, 5]))
    assert sequence_sums(torch.ones(1, 5), {"packed_seq_params": parameters}).tolist() == [2, 3]


def test_rows_whose_boundaries_fall_short_are_refused():
    batch = text(2) | {"cu_seqlens": torch.tensor([[0, 4, 16], [0, 4, 9]])}
    with pytest.raises(ValueError, match=r"cu_seqlens must rise from 0 to 16 in each of the 2 rows.*\[16, 9\]"):
        as_one_row(MicroBatch(batch))


def test_one_rank_reads_for_its_tp_group(megatron_ranks):
    causal = torch.ones(8, 1, LENGTH, LENGTH).triu(1).bool()
    batches = [batch | {"note": "text"} for batch in micro_batches(text(8) | {"attention_mask": causal})]
    results = megatron_ranks(4, trained_on, batches, tp=2, pp=2, reads=on_the_first_tp_rank)[::-1]
    assert_exact(results, lambda weights: dense_mean(weights, sequences_of(text(8))))


def without_a_reader():
    with pytest.raises(ValueError, match="needs data, and the data iterator of its first TP rank is None"):
        trained_on(micro_batches(text(2)), tp=2, reads=lambda: not on_the_first_tp_rank())


def test_a_stage_that_lacks_its_data_says_so_on_every_rank(megatron_ranks):
    megatron_ranks(2, without_a_reader)


def gradients_with_other_padding(**settings):
    padding = (torch.arange(LENGTH) >= LENGTH - 5).repeat(4, 1)
    found = []
    for filler in (0, 1):
        batch = text(4) | {"loss_mask": ~padding, "padding_mask": padding}
        batch["tokens"] = batch["tokens"].masked_fill(padding, filler)
        result = trained_on([batch], num_moe_experts=4, moe_aux_loss_coeff=0.5, **settings)
        found.append(torch.cat([piece.data.flatten() for piece in result.grads]))
    assert_near(*found)


@pytest.mark.parametrize("ours", [True, pytest.param(False, marks=since(16))], ids=["our layer", "Megatron's"])
def test_padding_reaches_no_router_on_any_stage(megatron_ranks, ours):
    megatron_ranks(4, gradients_with_other_padding, tp=2, pp=2, build=partial(gpt, ours=ours))


class PassingOn(GPTModel):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def subclassed(config, **options):
    model = gpt(config, ours=False, **options)
    model.__class__ = PassingOn
    return model


@since(16)
def test_padding_passes_through_a_subclass(megatron_ranks):
    megatron_ranks(1, gradients_with_other_padding, build=subclassed)


def in_both_modes(ours):
    padding = (torch.arange(LENGTH) >= LENGTH // 2).repeat(4, 1)
    batches = micro_batches(text(4) | {"loss_mask": ~padding, "padding_mask": padding})
    settings = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.5, "build": partial(gpt, ours=ours)}
    results = (trained_on(batches, calculate_per_token_loss=mode, **settings) for mode in (False, True))
    assert_near(*(torch.cat([piece.data.flatten() for piece in result.grads]) for result in results))


@pytest.mark.parametrize("ours", [True, pytest.param(False, marks=since(18))], ids=["our layer", "Megatron's"])
def test_padding_does_not_thin_the_balance_loss(megatron_ranks, ours):
    megatron_ranks(2, in_both_modes, ours)


def routing_padding():
    batch = text(2) | {"padding_mask": torch.zeros(2, LENGTH, dtype=torch.bool)}
    with pytest.warns(UserWarning, match="takes no padding_mask"):
        trained_on([batch], num_moe_experts=4, build=partial(gpt, ours=False))
    batch["padding_mask"][0, -3:] = True
    with pytest.raises(ValueError, match=r"would count padding .* Use moe_spec.* got 3 padded"):
        trained_on([batch], num_moe_experts=4, moe_aux_loss_coeff=0.1, build=partial(gpt, ours=False))


@pytest.mark.skipif(RELEASE >= (0, 16), reason="the layer takes the mask")
def test_a_layer_that_cannot_take_the_mask_is_named(megatron_ranks):
    megatron_ranks(1, routing_padding)


ROW_IDS = torch.tensor([2, 0, 2, 0])
SEQUENCE_IDS = [[2, 0], [0], [2, 2, 0], [0, 2, 0, 2]]
TOKEN_IDS = 2 * (torch.arange(4 * LENGTH).view(4, LENGTH) % 3 == 0)
BY_SEQUENCE = [row | {"dataset_id": torch.tensor(ids)} for row, ids in zip(packed_text(), SEQUENCE_IDS, strict=True)]
BLENDS = {
    "row": (micro_batches(text(4) | {"dataset_id": ROW_IDS}), None, ROW_IDS[:, None].expand(4, LENGTH)),
    "token": (micro_batches(text(4) | {"dataset_id": TOKEN_IDS}), None, TOKEN_IDS),
    "packed row": (as_megatron_lm_packs(dataset_id=ROW_IDS), BOUNDARIES, ROW_IDS[:, None].expand(4, LENGTH)),
    "packed sequence": (
        BY_SEQUENCE,
        BOUNDARIES,
        torch.cat([row["dataset_id"].repeat_interleave(row["cu_seqlens"][0].diff()) for row in BY_SEQUENCE]),
    ),
}


@pytest.mark.parametrize("layout", [{}, {"cp": 2}], ids=layout_id)
@pytest.mark.parametrize(("batches", "boundaries", "ids"), BLENDS.values(), ids=BLENDS)
def test_a_loss_for_each_dataset(megatron_ranks, batches, boundaries, ids, layout):
    results = megatron_ranks(2, trained_on, batches, BlendLoss(datasets=["web", "unused", "code"]), **layout)
    sequences = sequences_of(text(4), boundaries)
    assert_exact(results, lambda weights: dense_mean(weights, sequences))
    losses = torch.cat([dense_token_losses(whole(results, "weights"), sequence)[0] for sequence in sequences])
    for name, number in {"web": 0, "code": 2}.items():
        expected = losses[(ids.flatten() == number) & text(4)["loss_mask"].flatten()].mean()
        assert results[0].metrics[f"lm_loss/{name}"] == pytest.approx(expected.item(), 1e-5)
    assert "lm_loss/unused" not in results[0].metrics


@pytest.mark.parametrize(
    ("ids", "problem"),
    [
        (None, "needs 'dataset_id' in the batch"),
        (torch.tensor([0, 2]), r"dataset_id must be in \[0, 2\), as there are so many datasets, got 2"),
        (torch.tensor([0, 1, 1]), r"dataset_id must have shape \(2,\), for each sequence, or \(2, 16\)"),
        (torch.zeros(2), "dataset_id must be an integer tensor"),
    ],
)
def test_a_bad_dataset_id(ids, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        BlendLoss(datasets=2).terms(text(2) | {"dataset_id": ids}, Head.from_logits(torch.zeros(2, LENGTH, 37)))


@pytest.mark.parametrize("datasets", [0, "web", [], ["web", "web"]])
def test_bad_datasets(datasets):
    with pytest.raises(ValueError, match="datasets must be"):
        BlendLoss(datasets=datasets)


@torch.no_grad()
def test_validation_need_not_be_a_blend():
    terms = BlendLoss(datasets=2).terms(text(2), Head.from_logits(torch.zeros(2, LENGTH, 37)))
    assert set(terms) == set(BlendLoss(datasets=2).counts(text(2))) == {"lm_loss", "nll", "accuracy"}


def padded_length(**settings):
    config = start(tp=2, cp=2)
    vars(config).update(settings)
    batch = MicroBatch(text(1) | {"cu_seqlens": torch.tensor([[0, 3, 16]], dtype=torch.int32)})
    return padded_for_cp(batch, config)["tokens"].shape[1]


def fixed_lengths_and_multiples():
    assert padded_length() == 32
    assert padded_length(fp8="hybrid") == 64  # 16 on each rank of CP and SP
    assert padded_length(fp8="hybrid", fp8_recipe="mxfp8") == 128
    for name, value in {"tp_comm_overlap": True, "enable_cuda_graph": True, "cuda_graph_impl": "local"}.items():
        with pytest.raises(ValueError, match=f"{name} needs one length"):
            padded_length(**{name: value})


def test_padding_for_cp_suits_fp8_and_names_what_needs_one_length(megatron_ranks):
    megatron_ranks(4, fixed_lengths_and_multiples)


def with_masks():
    """The second micro-batch's mask keeps its documents apart, and the first's only hides the future."""
    batch, given = text(4), []
    future = torch.ones(16, 16, dtype=torch.bool).triu(1)
    apart = future.clone()
    apart[8:, :8] = True
    batches = micro_batches(batch)
    for each, mask in zip(batches, (future, apart), strict=True):
        each["attention_mask"] = mask.expand(2, 1, 16, 16)

    class Counting(MaskedTokenLoss):
        def counts(self, batch):
            assert dict.get(batch, "attention_mask") is None  # without loading it
            return super().counts(batch)

    def watched(config, **options):
        core = gpt(config, **options)
        core.decoder.register_forward_pre_hook(
            lambda _, __, more: given.append(more["attention_mask"]), with_kwargs=True
        )
        return core

    result = trained_on(batches, Counting(), reads=on_the_first_tp_rank, build=watched, tp=2)
    assert [mask is None for mask in given] == [True, False]
    return result


def test_only_a_mask_that_changes_something_is_sent_and_not_for_counting(megatron_ranks):
    sequences = sequences_of(text(4), [[0, 16], [0, 16], [0, 8, 16], [0, 8, 16]])
    assert_exact(megatron_ranks(2, with_masks), lambda weights: dense_mean(weights, sequences))


class ReadsTheMask(torch.nn.Module):
    def forward(self, hidden, attention_mask, **_):
        assert attention_mask is not None
        return hidden, None


class LatePositions(MaskedTokenLoss):
    """It does not name the key that it reads."""

    def _late(self, batch):
        return batch.updated({"loss_mask": batch["loss_mask"] * ({**batch}.get("position_ids") >= 8)})

    def counts(self, batch):
        return super().counts(self._late(batch))

    def terms(self, batch, output):
        return super().terms(self._late(batch), output)


def reading_more():
    def with_own_attention(config, **options):
        core = gpt(config, **options)
        core.decoder.layers[0].self_attention = ReadsTheMask()
        return core

    future = torch.ones(4, 1, 16, 16, dtype=torch.bool).triu(1)
    trained_on([text(4) | {"attention_mask": future}], build=with_own_attention, tp=2)
    return trained_on(micro_batches(text(4)), LatePositions(), reads=on_the_first_tp_rank, tp=2)


def test_your_own_module_or_loss_gets_what_it_reads(megatron_ranks):
    batch = text(4)
    batch["loss_mask"][:, :8] = False
    assert_exact(megatron_ranks(2, reading_more), lambda weights: dense_mean(weights, sequences_of(batch)))


def test_a_batch_on_the_device_remembers_its_unchanged_tensors():
    batch = MicroBatch(text(1)).to(torch.device("meta"))
    batch["labels"].add_(1)
    batch = batch.updated({"tokens": batch["tokens"] + 1}).on_host()
    assert [key for key, value in batch.items() if value.is_cpu] == ["loss_mask", "position_ids"]
