"""Each drop-in on real ranks, against the dense formula under its framework's conventions."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from nemo_distloss import rl
from tests import dense
from tests.dense import assert_near, leaf
from tests.ranks import collectives, grid

SIZE = 24


def columns_of(group):
    width = SIZE // group.size()
    return slice(group.rank() * width, (group.rank() + 1) * width)


def test_verls_logits_are_not_rounded_to_bf16():
    hidden, weight, labels = 3 * torch.randn(9, 16).bfloat16(), torch.randn(SIZE, 16).bfloat16(), torch.arange(9)
    expected = dense.log_probs_and_entropy(hidden.double() @ weight.double().T, labels)
    for actual, wanted in zip(rl.linear_cross_entropy(leaf(hidden), weight, labels), expected, strict=True):
        assert_near(actual, wanted)


def verl():
    torch.manual_seed(0)
    group = dist.group.WORLD
    columns, labels = columns_of(group), torch.randint(SIZE, (1, 7))
    whole = leaf(torch.randn(7, 1, 5), torch.float64), leaf(torch.randn(SIZE, 5), torch.float64)  # Megatron's order
    log_probs, entropy = dense.log_probs_and_entropy(whole[0][:, 0] @ whole[1].T, labels[0], temperature=0.7)
    for reduction, reduced in {"none": log_probs, "sum": log_probs.sum(), "Mean": log_probs.mean()}.items():
        inputs = leaf(whole[0]), leaf(whole[1][columns])
        actual = rl.linear_cross_entropy(*inputs, labels, 0.7, reduction, group)
        upstream = torch.randn_like(reduced), torch.randn_like(entropy)
        expected = torch.autograd.grad([reduced, entropy], whole, upstream, retain_graph=True)
        (hidden_grad, weight_grad), sent = collectives(lambda: torch.autograd.grad(actual, inputs, upstream))  # noqa: B023
        assert not sent
        dist.all_reduce(hidden_grad)  # as verl's caller does
        for ours, plain in [(actual[0], reduced), (actual[1], entropy), (hidden_grad, expected[0])]:
            assert_near(ours, plain, 1e-10)
        assert_near(weight_grad, expected[1][columns], 1e-10)
    assert_near(rl.linear_cross_entropy(*whole, labels, 0.7)[0], log_probs, 1e-10)  # None is no group, not the world


@pytest.mark.parametrize("size", [1, 2])
def test_verl_gets_a_partial_gradient_of_the_hidden_states(ranks, size):
    ranks(size, verl)


def nemo_rl(tp_size):
    torch.manual_seed(0)
    tp, cp = grid(tp_size)
    columns, positions = columns_of(tp), dense.zigzag([12], cp.rank(), cp.size())
    for length in (12, 9):  # the logits of the second are padded for CP
        whole, target = leaf(torch.randn(2, 12, SIZE), torch.float64), torch.randint(SIZE, (2, length))
        expected = dense.log_probs_and_entropy(whole[:, : length - 1], target[:, 1:])[0]
        logits, upstream = leaf(whole[:, positions, columns]), torch.randn_like(expected)
        arguments = logits, target, columns.start, columns.stop, tp
        unfiltered = SimpleNamespace(top_k=-1, top_p=1.0, temperature=0.5)
        actual = rl.from_parallel_logits_to_logprobs(*arguments, cp_group=cp, chunk_size=2, sampling_params=unfiltered)
        assert_near(actual, expected, 1e-10)
        (plain_grad,) = torch.autograd.grad(expected, whole, upstream)
        assert_near(
            *torch.autograd.grad(actual, logits, upstream), cp.size() * plain_grad[:, positions, columns], 1e-10
        )
        assert not rl.from_parallel_logits_to_logprobs(*arguments, True, cp).requires_grad


@pytest.mark.parametrize(("tp", "cp"), [(1, 1), (2, 1), (2, 2), (1, 3)])
def test_nemo_rl_shifts_the_ids_and_averages_gradients_over_cp(ranks, tp, cp):
    ranks(tp * cp, nemo_rl, tp)


def nemo_rl_packed(tp_size):
    torch.manual_seed(0)
    tp, cp = grid(tp_size)
    ends = (0, 12, 12, 36, 48)
    columns, positions = columns_of(tp), dense.zigzag([12, 24, 12], cp.rank(), cp.size())
    whole, target = leaf(torch.randn(1, 48, SIZE), torch.float64), torch.randint(SIZE, (1, 48))
    rolled = torch.cat([target[:, start:end].roll(-1, 1) for start, end in pairwise(ends)], dim=1)
    packed = dense.log_probs_and_entropy(whole, rolled)[0]
    rows = [packed[0, start : max(start, end - 1)][:19] for start, end in pairwise(ends)]
    padded = torch.stack([torch.nn.functional.pad(row, (0, 19 - len(row))) for row in rows])
    for expected, given, cu_seqlens, options in [
        (padded, target, ends, {}),
        (padded, rolled[:, positions], torch.tensor(ends, dtype=torch.int32), {"target_is_pre_rolled": True}),
        (packed[:, :-1], target, ends, {"return_packed_layout": True, "chunk_size": 4}),
    ]:
        logits, upstream = leaf(whole[:, positions, columns]), torch.randn_like(expected)
        arguments = logits, given, cu_seqlens, 20, columns.start, columns.stop
        call = partial(
            rl.from_parallel_logits_to_logprobs_packed_sequences, *arguments, group=tp, cp_group=cp, **options
        )
        assert_near(call(), expected, 1e-10)
        (plain_grad,) = torch.autograd.grad(expected, whole, upstream, retain_graph=True)
        assert_near(
            *torch.autograd.grad(call(), logits, upstream), cp.size() * plain_grad[:, positions, columns], 1e-10
        )
        assert not call(inference_only=True).requires_grad


@pytest.mark.parametrize(("tp", "cp"), [(1, 1), (2, 2), (1, 3)])
def test_nemo_rl_unpacks_a_packed_row(ranks, tp, cp):
    ranks(tp * cp, nemo_rl_packed, tp)


class Wrapped(dist.ProcessGroup):
    """Like slime's groups, it is not one that torch knows."""

    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.group = group


def slime():
    torch.manual_seed(0)
    group = dist.group.WORLD
    columns, tokens = columns_of(group), torch.randint(SIZE, (7,))
    whole, keep = leaf(torch.randn(7, SIZE), torch.float64), torch.rand(7, SIZE) < 0.2
    keep[0] = False
    for mask in (None, keep):
        logits = leaf(whole[:, columns])
        kept = whole if mask is None else whole.masked_fill(~mask.scatter(1, tokens[:, None], True), -torch.inf)
        expected = kept.log_softmax(1).gather(1, tokens[:, None]), dense.log_probs_and_entropy(whole, tokens)[1]
        local = None if mask is None else mask[:, columns]
        actual = rl.calculate_log_probs_and_entropy(logits, tokens, Wrapped(group), True, 3, local)
        upstream = [torch.randn_like(values) for values in expected]
        for ours, plain in zip(actual, expected, strict=True):
            assert_near(ours, plain, 1e-10)
        (plain_grad,) = torch.autograd.grad(expected, whole, upstream)
        assert_near(*torch.autograd.grad(actual, logits, upstream), plain_grad[:, columns], 1e-10)
    assert rl.calculate_log_probs_and_entropy(logits, tokens, group)[1] is None
    assert not rl.calculate_log_probs_and_entropy(logits, tokens, group, True, with_entropy_grad=False)[1].requires_grad
    assert [x.shape for x in rl.calculate_log_probs_and_entropy(logits[:0], tokens[:0], group, True)] == [(0,), (0,)]


@pytest.mark.parametrize("size", [1, 2])
def test_slime_gets_a_column_of_log_probs(ranks, size):
    ranks(size, slime)


LOGITS, IDS = torch.zeros(2, 4, SIZE), torch.zeros(2, 4, dtype=torch.int64)


def from_logits(target=IDS, end=SIZE, **sampling):
    return rl.from_parallel_logits_to_logprobs(
        LOGITS, target, 0, end, None, sampling_params=SimpleNamespace(**sampling)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_logits(top_k=20), "sampling_params.top_k=20 is not implemented"),
        (lambda: from_logits(top_p=0.9), "sampling_params.top_p=0.9 is not implemented"),
        (lambda: from_logits(end=12), r"vocab_start_index and vocab_end_index must be \(0, 24\)"),
        (lambda: from_logits(IDS.repeat(1, 2)), r"target must be \(batch, sequence\)"),
        (lambda: from_logits(IDS + SIZE), r"labels must be in \[0, 24\)"),
        (lambda: rl.calculate_log_probs_and_entropy(LOGITS, IDS, None), r"logits must have shape \(tokens, "),
        (lambda: rl.linear_cross_entropy(LOGITS, torch.eye(SIZE), IDS, 1.0, "batchmean"), "reduction must be one of"),
        (lambda: rl.linear_cross_entropy(LOGITS, torch.eye(SIZE), IDS[0]), r"labels must have shape \(8,\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
