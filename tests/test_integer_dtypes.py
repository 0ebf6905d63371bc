"""Ids may come in any integer dtype, and give what int64 gives."""

import pytest
import torch

import nemo_distloss as dl
from nemo_distloss import losses, rl
from nemo_distloss.moe import Experts, MoeLayer, Top2Router

DTYPES = [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64]
DRAW = torch.Generator().manual_seed(0)
HIDDEN = torch.randn(1, 6, 4, generator=DRAW)
WEIGHT = torch.randn(300, 4, generator=DRAW)
LOGITS = HIDDEN @ WEIGHT.T
LABELS = torch.tensor([[3, 127, 0, 5, 5, 99]])
IDS = torch.stack([LABELS, LABELS // 2 + 1], dim=-1)
ENDS = torch.tensor([0, 2, 6])
MASK = torch.ones(1, 6)


def of_loss(loss, **batch):
    return dict(loss.terms({"loss_mask": MASK, **batch}, dl.Head.from_hidden(HIDDEN, WEIGHT)))


def replayed(choices):
    return MoeLayer(4, 300, Top2Router(), Experts(300, 4, 2))(HIDDEN[0, : len(choices)], choices=choices).output


CALLS = {
    "cross_entropy": lambda to: dl.cross_entropy(LOGITS, to(LABELS)),
    "linear_cross_entropy": lambda to: dl.linear_cross_entropy(HIDDEN, WEIGHT, to(LABELS)),
    "dist_cross_entropy": lambda to: dl.dist_cross_entropy(LOGITS, to(LABELS), cu_seqlens=to(ENDS)),
    "token_log_probs": lambda to: dl.token_log_probs(LOGITS, to(LABELS)).log_probs,
    "compute_log_probs": lambda to: dl.compute_log_probs(LOGITS, to(LABELS), cu_seqlens=to(ENDS))[:2],
    "log_probs_at": lambda to: dl.linear_log_probs_at(HIDDEN, WEIGHT, to(IDS)),
    "embedding": lambda to: dl.VocabParallelEmbedding1D(300, 4)(to(LABELS)),
    "choices": lambda to: replayed(to(IDS[0])),
    "in_batch": lambda to: losses.in_batch_losses(
        HIDDEN[0], WEIGHT[:6], positive_ids=to(IDS[0]), query_ids=to(LABELS[0])
    )[0],
    "verl": lambda to: rl.linear_cross_entropy(HIDDEN, WEIGHT, to(LABELS)),
    "nemo_rl": lambda to: rl.from_parallel_logits_to_logprobs(LOGITS, to(LABELS), 0, 300, None),
    "slime": lambda to: rl.calculate_log_probs_and_entropy(LOGITS[0], to(LABELS[0]), None, True, -1, LOGITS[0] > 0),
    "packed batch": lambda to: of_loss(
        losses.MaskedTokenLoss(average="sequence"), labels=to(LABELS), cu_seqlens=to(ENDS)[None]
    ),
    "blend": lambda to: of_loss(losses.BlendLoss(datasets=2), labels=to(LABELS), dataset_id=to(LABELS % 2)),
    "teacher_ids": lambda to: of_loss(
        losses.DistillationLoss(), labels=to(LABELS), teacher_ids=to(IDS), teacher_log_probs=torch.full((1, 6, 2), -1.0)
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_integer_dtype_gives_the_result_of_int64(call):
    def result(dtype):
        torch.manual_seed(0)
        return call(lambda ids: ids.to(dtype))

    for dtype in DTYPES:
        torch.testing.assert_close(result(dtype), result(torch.int64), rtol=0, atol=0, msg=str(dtype))


def test_choices_past_a_byte_come_as_uint16():
    layer = MoeLayer(4, 300, Top2Router(), Experts(300, 4, 2))
    choices = torch.tensor([[299, 0], [256, 17]])
    narrow, wide = (layer(HIDDEN[0, :2], choices=each) for each in (choices.to(torch.uint16), choices))
    assert torch.equal(narrow.output, wide.output)
    assert narrow.tokens_per_expert.nonzero().flatten().tolist() == [0, 17, 256, 299]
