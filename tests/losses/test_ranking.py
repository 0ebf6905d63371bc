import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from nemo_distloss.losses import RankingLoss, hard_negative_losses, in_batch_losses
from nemo_distloss.losses.ranking import pool
from tests.costs import Costs
from tests.dense import assert_near, leaf


def plain(
    queries, positives, negatives, mask, ids=None, in_batch=True, scale=3.0, smoothing=0.1, clamp=False, query_ids=None
):
    """Each example's loss and rank, from a list of its candidates with the positive first."""
    losses, ranks = [], []
    ids, query_ids = (torch.arange(len(queries)) if each is None else each for each in (ids, query_ids))
    listed, query_ids = ids.reshape(len(ids), -1).tolist(), query_ids.tolist()
    ids = [each[0] for each in listed]
    for i, query in enumerate(queries):
        its_own = {document for asked, document in zip(query_ids, ids, strict=True) if asked == query_ids[i]}
        its_own |= set(listed[i])
        others = [p for j, p in enumerate(positives) if in_batch and ids[j] not in its_own]
        scores = torch.stack([positives[i], *others, *negatives[i][mask[i]]]) @ query
        scores = scale * (scores.clamp(-1, 1) if clamp else scores)
        losses.append(F.cross_entropy(scores, torch.tensor(0), label_smoothing=smoothing))
        ranks.append((scores >= scores[0]).sum())
    return torch.stack(losses), torch.stack(ranks)


def problem(count, negatives):
    torch.manual_seed(count)
    tensors = [leaf(0.6 * torch.randn(count, *shape, 5).double()) for shape in ((), (), (negatives,))]
    return tensors, torch.rand(count, negatives) < 0.6, torch.randint(4, (count,))


def uneven_ranks(counts, negatives, clamp, given):
    pool._TILE_ELEMENTS, before = 2 * sum(counts), pool._TILE_ELEMENTS  # two queries in a tile
    (whole, mask, ids), upstream = problem(sum(counts), negatives), torch.randn(sum(counts)).double()
    ids = {"positive_ids": 2**50 * ids, "query_ids": torch.randint(-2, 3, ids.shape)}
    if "further" in given:
        ids["positive_ids"] = torch.stack([ids["positive_ids"], 2**50 * torch.randint(-1, 6, (sum(counts),))], 1)
    ids = {name: values for name, values in ids.items() if name.startswith(given)}
    expected = plain(*whole, mask, ids.get("positive_ids"), clamp=clamp, query_ids=ids.get("query_ids"))[0]
    grads = torch.autograd.grad(expected, whole, upstream, materialize_grads=True)
    ours = slice(sum(counts[: dist.get_rank()]), sum(counts[: dist.get_rank() + 1]))
    inputs = [leaf(x[ours]) for x in (*whole[:2], torch.where(mask[..., None], whole[2], math.nan))]
    options = {"negative_mask": mask[ours], "clamp_scores": clamp} | {name: ids[name][ours] for name in ids}
    actual = in_batch_losses(*inputs, scale=3, label_smoothing=0.1, gather_group=dist.group.WORLD, **options)
    assert_near(actual, expected[ours], 1e-12)
    for grad, expected_grad in zip(torch.autograd.grad(actual, inputs, upstream[ours]), grads, strict=True):
        assert_near(grad, expected_grad[ours], 1e-11)
    pool._TILE_ELEMENTS = before


@pytest.mark.parametrize("counts", [[7], [3, 3], [5, 0, 2]], ids=str)
@pytest.mark.parametrize(("negatives", "clamp"), [(0, False), (3, False), (2, True)])
@pytest.mark.parametrize(
    "given", ["positive", "query", ("positive", "further"), ("positive", "query", "further")], ids=str
)
def test_in_batch_on_uneven_ranks(ranks, counts, negatives, clamp, given):
    ranks(len(counts), uneven_ranks, counts, negatives, clamp, given)


def orthonormal():
    rows = torch.eye(3).tensor_split(dist.get_world_size())[dist.get_rank()]
    assert_near(in_batch_losses(rows, rows, scale=1, gather_group=dist.group.WORLD), [0.55144] * len(rows))
    assert in_batch_losses(rows[:0], rows[:0], gather_group=dist.group.WORLD).shape == (0,)


@pytest.mark.parametrize("size", [1, 2])
def test_three_orthonormal_pairs(ranks, size):
    ranks(size, orthonormal)


def test_a_duplicate_is_no_negative():
    queries, positives = torch.randn(2, 4), torch.randn(4).expand(2, 4)
    assert in_batch_losses(queries, positives, positive_ids=torch.tensor([7, 7])).tolist() == [0, 0]
    assert_near(in_batch_losses(queries, positives), [0.69315] * 2)


@pytest.mark.parametrize("negatives", [0, 3])
def test_hard_negatives(negatives):
    whole, mask, _ = problem(6, negatives)
    actual = hard_negative_losses(*whole, scale=3, label_smoothing=0.1, negative_mask=mask)
    expected = plain(*whole, mask, in_batch=False)[0]
    assert_near(actual + 1, expected + 1, 1e-12)
    for grads in zip(
        *(torch.autograd.grad(x.sum(), whole, materialize_grads=True) for x in (actual, expected)), strict=True
    ):
        assert_near(grads[0] + 1, grads[1] + 1, 1e-12)


def test_scores_are_fp32_under_autocast():
    inputs = [x.bfloat16() for x in problem(6, 2)[0]]
    with torch.autocast("cpu", torch.bfloat16):
        actual = in_batch_losses(*inputs, scale=3, label_smoothing=0.1)
    assert_near(actual, plain(*(x.double() for x in inputs), torch.ones(6, 2).bool())[0])


@pytest.mark.parametrize("in_batch", [True, False])
def test_matryoshka_metrics_and_filler(in_batch):
    (queries, positives, negatives), mask, ids = problem(9, 2)
    rows = torch.cat([queries[:, None], positives[:, None], negatives], 1)
    batch = {"negative_mask": mask, "positive_ids": ids, "sample_mask": torch.arange(9) < 7}
    terms = RankingLoss(2, 3.0, 0.1, in_batch, matryoshka_dims=[5, 2]).terms(batch, rows.flatten(0, 1))
    prefixes = [F.normalize(rows[:7, :, :width], dim=-1) for width in (2, 5)]
    (short, _), (long, ranks) = (plain(x[:, 0], x[:, 1], x[:, 2:], mask, ids[:7], in_batch) for x in prefixes)
    assert_near(terms["ranking_loss"], (short + long).sum(), 1e-12)
    assert terms["accuracy"] == (ranks == 1).sum()
    assert_near(terms["mrr"], (1 / ranks).sum())


@pytest.mark.parametrize("in_batch", [True, False])
@pytest.mark.parametrize("value", [1, math.nan])
def test_a_tie_or_a_nan_counts_against_the_positive(in_batch, value):
    rows = value * F.normalize(torch.randn(100, 1, 64), dim=-1).expand(-1, 3, -1).flatten(0, 1)
    terms = RankingLoss(in_batch=in_batch).terms({}, rows)
    assert (terms["accuracy"], terms["mrr"]) == (0, 50)


def with_a_plain_empty_tensor():
    whole, mask, _ = problem(3, 0)
    inputs = [torch.empty(0, 5).double()] * 2 if dist.get_rank() else whole[:2]
    in_batch_losses(*inputs, scale=3, label_smoothing=0.1, gather_group=dist.group.WORLD).sum().backward()
    if not dist.get_rank():
        assert_near(whole[1].grad, torch.autograd.grad(plain(*whole, mask)[0].sum(), whole[1])[0])


def test_an_empty_rank_needs_no_gradient_of_its_own(ranks):
    ranks(2, with_a_plain_empty_tensor)


class Operands(Costs):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if operator.overloadpacket.__name__.startswith(("mm", "addmm")) and result.numel() > 64:
            self.products.add((args[1].dtype, result.dtype))
        return result


@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a product with a wider result")
@pytest.mark.parametrize("count", [512, 8192])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_on_a_gpu_16_bit_embeddings_are_multiplied_in_16_bits(count, dtype):
    rows, costs = leaf(torch.empty(2, count, 64, device="meta"), dtype), Operands()
    ids = torch.empty(count, dtype=torch.int64, device="meta")
    costs.products = set()
    with costs:
        losses = in_batch_losses(*rows, positive_ids=ids, query_ids=ids)
        assert costs.products == {(dtype, torch.float32)}
        losses.sum().backward()
    assert ((torch.float32, torch.float32) in costs.products) == (dtype == torch.float16)


def test_a_pool_of_the_step_needs_a_driver():
    with pytest.raises(ValueError, match="needs the DistLoss callback or ForwardStep"):
        RankingLoss(pool="step").terms({}, torch.zeros(6, 4))
    with pytest.raises(ValueError, match="needs in_batch=True"):
        RankingLoss(pool="step", in_batch=False)


def test_rows_that_do_not_group():
    with pytest.raises(ValueError, match="7 rows do not make examples of 3"):
        RankingLoss(1).terms({}, torch.zeros(7, 4))
