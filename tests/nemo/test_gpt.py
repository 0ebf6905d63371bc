"""The step's gradient equals that of one process computing the plain formula."""

import logging
import math
from functools import partial
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule
from nemo import lightning as nl
from nemo.collections.common.parts.utils import extend_instance
from nemo.collections.llm.gpt.model.base import local_layer_spec
from nemo.collections.llm.gpt.model.gemma2 import Gemma2OutputLayer
from torch.utils.data import default_collate

from examples.focal_loss import FocalLoss
from nemo_distloss import DistLoss, MaskedTokenLossReduction
from nemo_distloss.losses import Field, Loss, MaskedTokenLoss
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.models.layers.base import GptSubclass
from nemo_distloss.models.layers.lora import LoRA
from nemo_distloss.nemo.validation import completed
from tests import dense, dense_models
from tests.megatron.harness import start
from tests.nemo.harness import LENGTH, VOCABULARY, llama, one_step, run, text_samples
from tests.parity import assert_exact, errors, layout_id, whole
from tests.schedules import SCHEDULES

SHARDED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
PER_TOKEN, TIED = {"calculate_per_token_loss": True}, {"share_embeddings_and_output_weights": True}
LAYOUTS = [
    {"mbs": 1},
    {"mbs": 8, **TIED},
    {"dp": 2, "mbs": 2},
    {"dp": 2, **PER_TOKEN, **TIED},
    {"dp": 2, "ddp": {"average_in_collective": True, **SHARDED}},
    {"dp": 2, "ddp": SHARDED, **PER_TOKEN, **TIED},
    {"dp": 2, "sampler": "batch"},
    {"tp": 2, "transformer_layer_spec": local_layer_spec},
    {"tp": 2, "sp": True, "mbs": 2, **TIED},
    {"pp": 2, **TIED},
    {"pp": 2, "vp": 2, **PER_TOKEN},
    {"pp": 2, "vp": 2, **TIED},
    {"cp": 2, "mbs": 4},
    {"cp": 2, **PER_TOKEN},
    {"tp": 2, "sp": True, "cp": 2, "ddp": {"average_in_collective": True}},
    {"dp": 2, "pp": 2, "ddp": SHARDED, **PER_TOKEN, **TIED},
]


def distloss(*args, **kwargs):
    return [DistLoss(*args, **kwargs)]


def logits_of(weights, batch):
    return dense_models.llama(weights, batch["tokens"])[0][..., :VOCABULARY]


def token_mean(weights, samples=None, **options):
    batch = default_collate(samples or text_samples())
    return dense.cross_entropy(logits_of(weights, batch), batch["labels"], token_weights=batch["loss_mask"], **options)


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
def test_the_gradient_is_exact(megatron_ranks, layout, head):
    assert_exact(run(megatron_ranks, layout, partial(distloss, **head)), token_mean)


@pytest.mark.parametrize("layout", [{"tp": 2, "sp": True}, {"tp": 2, "parallel_output": False}], ids=layout_id)
def test_from_logits(megatron_ranks, layout):
    assert_exact(run(megatron_ranks, layout, partial(distloss, fused_head=False)), token_mean)


def test_stock_nemo_fails_the_same_check(megatron_ranks):
    loss_error, gradient_error = errors(run(megatron_ranks, {"dp": 2}, list, vocab_size=VOCABULARY), token_mean)
    assert loss_error < 1e-5  # it logs the right loss
    assert gradient_error > 0.1  # and trains on another


@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
def test_bf16_adds_the_heads_gradient_in_fp32(megatron_ranks, head):
    results = run(megatron_ranks, {"mbs": 8, "bf16": True}, partial(distloss, **head))
    assert_exact(results, token_mean, 0.05)
    grad = whole(results, "grads")["output_layer.weight"]
    assert not torch.equal(grad, grad.bfloat16().double())


def smoothed_per_sequence():
    return [DistLoss(MaskedTokenLossReduction(label_smoothing=0.1, z_loss=0.01, average="sequence"))]


def sequence_mean(weights, **options):
    counted = [sample for sample in text_samples() if sample["loss_mask"].any()]
    return sum(token_mean(weights, [sample], **options) for sample in counted) / len(counted)


@pytest.mark.parametrize("layout", [{"dp": 2, "cp": 2}, {"tp": 2, **PER_TOKEN}], ids=layout_id)
def test_options_and_metrics(megatron_ranks, layout):
    results, batch = run(megatron_ranks, layout, smoothed_per_sequence), default_collate(text_samples())
    assert_exact(results, partial(sequence_mean, label_smoothing=0.1, z_loss=0.01))
    weights = whole(results, "weights")
    right = logits_of(weights, batch).argmax(-1) == batch["labels"]
    assert results[0].logged["accuracy"] == pytest.approx(right[batch["loss_mask"] > 0].double().mean().item())
    assert results[0].logged["perplexity"] == pytest.approx(math.exp(token_mean(weights)), 1e-5)


@pytest.mark.parametrize("layout", [{"dp": 2, "mbs": 2}, {"pp": 2}, {"cp": 2, "sampler": "batch"}], ids=layout_id)
def test_validation_is_exact_with_a_partial_last_batch(megatron_ranks, layout):
    results = run(megatron_ranks, layout, distloss, held_out=text_samples(13))
    expected = token_mean(whole(results, "weights"), text_samples(13)).item()
    assert [result.logged["val_loss"] for result in results] == pytest.approx([expected] * 2, 1e-6)


def dropping_the_last_batch():
    return [DistLoss(val_drop_last=True)]


def with_unmarked_loaders(callbacks):
    """As NeMo's mock and BERT data modules have."""
    with mock.patch(
        "tests.nemo.harness.WrappedDataLoader", lambda _, **options: torch.utils.data.DataLoader(**options)
    ):
        return one_step(callbacks, held_out=text_samples(13))


@pytest.mark.parametrize(("callbacks", "samples"), [(distloss, 13), (dropping_the_last_batch, 8)])
def test_a_loader_need_not_say_that_it_is_for_validation(megatron_ranks, callbacks, samples):
    results = megatron_ranks(1, with_unmarked_loaders, callbacks)
    assert results[0].logged["val_loss"] == pytest.approx(
        token_mean(whole(results, "weights"), text_samples(13)[:samples]).item()
    )


class PassesLoadersOn(nl.MegatronDataSampler):
    def transform_dataloader(self, dataloader, consumed_samples=0):
        return dataloader


class SamplesLoaders(nl.MegatronDataSampler):
    def transform_dataloader(self, dataloader, consumed_samples=0):
        return super().transform_dataloader(dataloader)


def completed_samples(kind):
    start()
    trainer = SimpleNamespace(strategy=SimpleNamespace(data_sampler=kind(16, 1, 8)), testing=True)
    return len(completed(trainer, MaskedTokenLoss(), ["test"], torch.utils.data.DataLoader(text_samples(13))).dataset)


def test_a_loader_that_keeps_its_own_batches_is_left_alone(megatron_ranks):
    assert [megatron_ranks(1, completed_samples, kind)[0] for kind in (PassesLoadersOn, SamplesLoaders)] == [13, 16]


class Multimodal(MegatronModule):
    """As NeMo's are, it is no language model, and holds one."""

    def __init__(self, core):
        super().__init__(core.config)
        self.language_model, self.model_type, self.set_input_tensor = core, core.model_type, core.set_input_tensor
        self.pre_process = self.post_process = True
        self.share_embeddings_and_output_weights = False

    def forward(self, *args, **kwargs):
        return self.language_model(*args, **kwargs)


class MultimodalModel(GptSubclass):
    def configure_model(self, *args, **kwargs):
        if not hasattr(self, "module"):
            super().configure_model(*args, **kwargs)
            self.module = Multimodal(self.module)


def around_a_language_model(callbacks):
    with mock.patch(
        "tests.nemo.harness.language_model",
        lambda chunk: next(each for each in chunk.modules() if isinstance(each, Multimodal)).language_model,
    ):
        return one_step(callbacks, partial(llama, MultimodalModel)).loss


def test_a_model_that_holds_a_language_model(megatron_ranks):
    ours, stock = (megatron_ranks(1, around_a_language_model, callbacks) for callbacks in (distloss, list))
    assert ours == pytest.approx(stock)


class OwnLossModel(GptSubclass):
    average = "token"

    @property
    def training_loss_reduction(self):
        self._training_loss_reduction = self._training_loss_reduction or MaskedTokenLossReduction(average=self.average)
        return self._training_loss_reduction


def selected_before_the_trainer_starts(**settings):
    model = llama(**settings)
    model._training_loss_reduction = MaskedTokenLossReduction()
    return model


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ({"dp": 2}, partial(llama, OwnLossModel)),
        ({"tp": 2, **PER_TOKEN}, partial(llama, OwnLossModel)),
        ({"pp": 2, "vp": 2}, partial(llama, OwnLossModel)),
        ({"dp": 2, "sampler": "batch"}, selected_before_the_trainer_starts),
    ],
    ids=["dp", "tp", "virtual stages", "set beforehand"],
)
def test_a_reduction_is_exact_without_the_callback(megatron_ranks, layout, model):
    assert_exact(run(megatron_ranks, layout, list, model=model), token_mean)


class ForgetfulModel(GptSubclass):
    """It never holds its reduction, so nothing can be learnt of that before a step."""

    @property
    def training_loss_reduction(self):
        return MaskedTokenLossReduction()


def with_batched_exchange(callbacks, model):
    with pytest.raises(ValueError, match="Set batch_p2p_comm=False"):
        one_step(callbacks, model, pp=2, vp=2, batch_p2p_comm=True)


@pytest.mark.parametrize(("callbacks", "model"), [(distloss, llama), (list, partial(llama, OwnLossModel))])
def test_nemos_default_exchange_is_refused_where_it_swaps_gradients(megatron_ranks, callbacks, model):
    megatron_ranks(2, with_batched_exchange, callbacks, model)


def forgetful(samples=None):
    settings = {"vocab_size": VOCABULARY, "cross_entropy_loss_fusion": False}
    if samples is not None:
        return one_step(list, partial(llama, ForgetfulModel), samples, **settings)
    with pytest.raises(ValueError, match=r"Add trainer\.callbacks\+=distloss"):
        one_step(list, partial(llama, ForgetfulModel), **settings)


def test_a_reduction_that_cannot_count_needs_equal_counts(megatron_ranks):
    megatron_ranks(1, forgetful)
    samples = [sample | {"loss_mask": torch.ones(LENGTH)} for sample in text_samples()]
    assert_exact(megatron_ranks(2, forgetful, samples), partial(token_mean, samples=samples))


class TestedModel(GptSubclass):
    __test__ = False

    def test_step(self, batch, *_):
        return self.forward_step(batch)


def on_the_test_set(model):
    return model.trainer.test(model, model.trainer.datamodule, verbose=False)[0]


def test_trainer_test_gives_the_mean_of_our_loss_over_every_sample(megatron_ranks):
    options = {"model": partial(llama, TestedModel), "held_out": text_samples(13), "after": on_the_test_set}
    results = run(megatron_ranks, {"dp": 2}, smoothed_per_sequence, **options)
    weights, counted = whole(results, "weights"), [s for s in text_samples(13) if s["loss_mask"].any()]
    expected = sum(token_mean(weights, [s], label_smoothing=0.1, z_loss=0.01) for s in counted) / len(counted)
    assert results[0].extra["test_loss"] == pytest.approx(expected.item(), 1e-5)


class PerSequenceModel(GptSubclass):
    average = "sequence"
    training_loss_reduction = OwnLossModel.training_loss_reduction


def test_without_the_callback_a_mean_per_sequence_is_exact_under_cp(megatron_ranks):
    layout = {"cp": 2, "mbs": 2, "vocab_size": VOCABULARY, "cross_entropy_loss_fusion": False, **PER_TOKEN}
    assert_exact(run(megatron_ranks, layout, list, model=partial(llama, PerSequenceModel)), sequence_mean)


class CappedLayer(ColumnParallelLinear):
    def forward(self, *args, **kwargs):
        logits, bias = super().forward(*args, **kwargs)
        return 2 * torch.tanh(logits / 2), bias


class CappedModel(GptSubclass):
    def configure_model(self, vp_stage=None):
        super().configure_model(vp_stage)
        language_model(self).output_layer.__class__ = CappedLayer


def with_an_obstacle(reason, **settings):
    with pytest.raises(ValueError, match=f"fused_head=True is not possible here: .*{reason}"):
        one_step(partial(distloss, fused_head=True), **settings)
    lines, logger = [], logging.getLogger("nemo_distloss")
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    result = one_step(distloss, **settings)
    logger.filters.clear()
    assert [reason in line for line in lines] == [True]
    return result


def test_a_subclassed_output_layer_works_from_logits(megatron_ranks):
    results = megatron_ranks(1, with_an_obstacle, "CappedLayer", model=partial(llama, CappedModel))
    assert_exact(results, partial(token_mean, softcap=2.0))


class GemmaModel(GptSubclass):
    def configure_model(self, vp_stage=None):
        super().configure_model(vp_stage)
        self.config.final_logit_softcapping = 2.0
        extend_instance(language_model(self).output_layer, Gemma2OutputLayer)  # as NeMo's Gemma2Model does


@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
def test_gemma_2s_soft_cap_is_fused(megatron_ranks, head):
    results = run(megatron_ranks, {"tp": 2, **TIED}, partial(distloss, **head), model=partial(llama, GemmaModel))
    assert_exact(results, partial(token_mean, softcap=2.0))


class CappedAgain(MaskedTokenLoss):
    def terms(self, batch, output):
        options = {"token_weights": batch["loss_mask"], "reduction": "sum", "softcap": 1.5}
        return {"lm_loss": output.cross_entropy(batch["labels"], **options)}

    def report(self, means):
        return means


def test_a_second_soft_cap_works_from_logits(megatron_ranks):
    def expected(weights):
        batch = default_collate(text_samples())
        logits = dense.transformed(logits_of(weights, batch), softcap=2.0)
        return dense.cross_entropy(logits, batch["labels"], token_weights=batch["loss_mask"], softcap=1.5)

    assert_exact(run(megatron_ranks, {}, partial(distloss, CappedAgain()), model=partial(llama, GemmaModel)), expected)


def test_the_example_loss_in_chunks(megatron_ranks):
    def expected(weights):
        batch = default_collate(text_samples())
        log_p, _ = dense.log_probs_and_entropy(logits_of(weights, batch), batch["labels"])
        return -((1 - log_p.exp()) ** 2 * log_p)[batch["loss_mask"] > 0].mean()

    callbacks = partial(distloss, FocalLoss(), **SCHEDULES["chunk"])
    assert_exact(run(megatron_ranks, {"tp": 2, "sp": True, "mbs": 2}, callbacks), expected)


def unchanged_model(model):
    core, batch = language_model(model), default_collate(text_samples(2))
    inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
    return core(*inputs).detach(), core(*inputs, labels=batch["labels"]).shape, list(model.state_dict())


def test_the_model_is_left_as_it_was(megatron_ranks):
    (ours,), (stock,) = (run(megatron_ranks, {}, callbacks, after=unchanged_model) for callbacks in (distloss, list))
    assert torch.equal(ours.extra[0], stock.extra[0])
    assert ours.extra[1:] == stock.extra[1:]


class Advantage(Loss):
    """Reads a key for each token and one for each sequence, neither of which NeMo's data step keeps."""

    batch_fields: ClassVar = {"bonus": Field("token"), "advantage": Field("sequence")}

    def counts(self, batch):
        return {"policy": batch["loss_mask"].sum()}

    def terms(self, batch, output):
        log_probs = output.token_log_probs(batch["labels"]).log_probs
        return {"policy": -(log_probs * (batch["bonus"] + batch["advantage"][:, None]) * batch["loss_mask"]).sum()}


def test_the_keys_that_a_loss_names_are_kept(megatron_ranks):
    samples = [s | {"bonus": torch.rand(LENGTH), "advantage": torch.rand(())} for s in text_samples()]
    batch = default_collate(samples)

    def expected(weights):
        scale = (batch["bonus"] + batch["advantage"][:, None]) * batch["loss_mask"]
        losses = dense.cross_entropy(logits_of(weights, batch), batch["labels"], reduction="none")
        return (losses * scale).sum() / batch["loss_mask"].sum()

    assert_exact(run(megatron_ranks, {"cp": 2, "mbs": 2}, partial(distloss, Advantage()), samples=samples), expected)


def not_finite():
    samples = [s | {"bonus": torch.full((LENGTH,), math.nan), "advantage": torch.ones(())} for s in text_samples()]
    with pytest.raises(FloatingPointError, match="step 0 is not finite: policy = nan"):
        one_step(partial(distloss, Advantage()), samples=samples)


def test_a_loss_that_is_not_finite_stops_the_run(megatron_ranks):
    megatron_ranks(1, not_finite)


def lora():
    return [DistLoss(), LoRA(dim=4, alpha=4)]


@pytest.mark.parametrize("layout", [{"dp": 2}, {"tp": 2}], ids=layout_id)
def test_lora_on_packed_sequences(megatron_ranks, layout):
    cuts = [3, 5, 8, 13, 2, 9, 11, 6]
    packed = [  # as NeMo's packed fine-tuning dataset lays them out
        sample | {"cu_seqlens": torch.tensor([0, cut, LENGTH, -1]).int(), "cu_seqlens_argmin": torch.tensor([3]),
                  "max_seqlen": torch.tensor([max(cut, LENGTH - cut)]).int(), "attention_mask": torch.tensor(1)}
        for sample, cut in zip(text_samples(), cuts, strict=True)
    ]  # fmt: skip

    def expected(weights):
        parts = [
            {key: sample[key][part] for key in ("tokens", "labels", "loss_mask")}
            for sample, cut in zip(packed, cuts, strict=True)
            for part in (slice(cut), slice(cut, None))
        ]
        return sum(token_mean(weights, [p], reduction="sum") for p in parts) / sum(p["loss_mask"].sum() for p in parts)

    results = run(megatron_ranks, layout, lora, samples=packed, sampler="batch")
    assert_exact(results, expected, trained=lambda key: "adapter" in key)


def test_an_unknown_loss_is_refused():
    with pytest.raises(TypeError, match="no counterpart of function"):
        DistLoss(F.cross_entropy)
