"""With virtual stages a step is exact or refused, also where Megatron would swap what ranks send, or deadlock."""

from types import SimpleNamespace

import pytest
import torch

from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep, forward_backward
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.megatron.stacks.model import RELEASE
from tests.megatron.harness import LENGTH, VOCABULARY, dense_mean, sequences_of, since, text, virtual_stages
from tests.megatron.harness import micro_batches as cut
from tests.megatron.test_post_training import VARIABLE
from tests.parity import assert_exact, copies, gradients

before_21 = pytest.mark.skipif(RELEASE >= (0, 21), reason="Megatron-Core 0.21 keeps the directions apart")


def micro_batches(count, shorter_by=0):
    return [
        {key: values[:, : LENGTH - shorter_by * index] for key, values in batch.items()}
        for index, batch in enumerate(cut(text(2 * count)))
    ]


def step(chunks, batches, **options):
    return forward_backward(chunks, batches, MaskedTokenLoss(), vocab_size=VOCABULARY, **options)


def stepped(batches, max_tokens, **settings):
    chunks = virtual_stages(**VARIABLE, **settings)
    metrics = step(chunks, batches, max_tokens=max_tokens)
    assert chunks[0].config.variable_seq_lengths
    for parameter in torch.nn.ModuleList(chunks).parameters():
        parameter.main_grad = parameter.grad
    return SimpleNamespace(weights=copies(chunks), grads=gradients(chunks), loss=metrics["loss"])


@pytest.mark.parametrize(
    ("pp", "count", "shorter_by", "max_tokens", "settings"),
    [
        (2, 2, 0, None, {}),
        (2, 4, 0, None, {}),
        (2, 4, 3, 20, {}),
        (2, 4, 3, 200, {}),
        (3, 3, 3, None, {}),
        (3, 4, 0, None, {"microbatch_group_size_per_vp_stage": 4}),
        (4, 4, 3, 200, {}),
        (4, 8, 1, None, {}),
        pytest.param(2, 4, 3, None, {"batch_p2p_comm": True}, marks=since(21)),
    ],
)
def test_the_gradient_is_exact_with_variable_lengths(megatron_ranks, pp, count, shorter_by, max_tokens, settings):
    batches = micro_batches(count, shorter_by)
    results = megatron_ranks(pp, stepped, batches, max_tokens, pp=pp, **settings)
    assert_exact(results, lambda weights: dense_mean(weights, [row for each in batches for row in sequences_of(each)]))


def refused(batches, cause, options, **settings):
    chunks = virtual_stages(**VARIABLE, **settings)
    with pytest.raises(ValueError, match=cause):
        step(chunks, batches, **options)


UNPADDED = [row | {"cu_seqlens": torch.tensor([[0, 3, LENGTH]])} for row in cut(text(2), 1)]


@pytest.mark.parametrize(
    ("layout", "batches", "options", "cause"),
    [
        ({"pp": 4}, micro_batches(4, 3), {}, "only 4 micro-batches.*Pad them"),
        ({"pp": 4}, micro_batches(4), {"forward": gpt_forward}, "only 4 micro-batches.*variable_seq_lengths=False"),
        ({"pp": 2, "cp": 2}, UNPADDED, {}, "with virtual stages"),
        pytest.param({"pp": 2}, micro_batches(4, 3), {}, "swaps the shapes", marks=before_21),
    ],
)
def test_lengths_that_cannot_be_sent_are_refused(megatron_ranks, layout, batches, options, cause):
    megatron_ranks(layout["pp"] * layout.get("cp", 1), refused, batches, cause, options, **layout)


def with_batched_exchange():
    chunks = virtual_stages(batch_p2p_comm=True)
    with pytest.raises(ValueError, match="Set batch_p2p_comm=False"):
        step(chunks, micro_batches(4))
    with pytest.raises(ValueError, match="Set batch_p2p_comm=False"):
        ForwardStep(num_microbatches=4)(iter(micro_batches(4)), chunks[0])


@before_21
def test_the_exchange_that_swaps_gradients_is_refused(megatron_ranks):
    megatron_ranks(2, with_batched_exchange)
