import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nemo_distloss as dl
from tests import dense
from tests.dense import assert_near

KINDS = [dl.VocabParallelEmbedding1D, dl.Embedding1D]
OPTIONS = [
    {},
    {"padding_idx": -2},
    {"max_norm": 1.5, "norm_type": 1.0, "padding_idx": 0},
    {"max_norm": 0.9, "norm_type": torch.inf},
    {"scale_grad_by_freq": True},
]


def part(module, whole):
    dim = module.weight.partition_dim
    return whole.narrow(dim, module.start, module.weight.shape[dim])


def equals_native(kind):
    torch.manual_seed(0)
    for shape in [(11, 5), (4, 4)]:  # of three ranks, the last gets a short part, and then none
        for options in OPTIONS:
            native = nn.Embedding(*shape, **options, dtype=torch.float64)
            ours, ids = kind.from_native_module(native, dist.group.WORLD), torch.randint(shape[0] - 1, (3, 7))
            actual, expected, upstream = ours(ids), native(ids), torch.randn(3, 7, shape[1]).double()
            actual.backward(upstream)
            expected.backward(upstream)
            assert_near(actual, expected, 1e-12)
            assert_near(ours.weight, part(ours, native.weight), 1e-12)
            assert_near(ours.weight.grad, part(ours, native.weight.grad), 1e-12)
    with pytest.raises(ValueError, match=r"ids must be in \[0, 4\), got 4"):
        ours(torch.tensor([1, 4]))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_nn_embedding(ranks, kind, size):
    ranks(size, equals_native, kind)


def seeded(kind, *args, **kwargs):
    torch.manual_seed(3)
    return kind(*args, **kwargs)


def padding_on_a_later_shard():
    native, ours = seeded(nn.Embedding, 8, 3, 5), seeded(dl.VocabParallelEmbedding1D, 8, 3, 5, group=dist.group.WORLD)
    output = ours(torch.arange(8))
    output.sum().backward()
    assert torch.equal(output, native.weight)
    assert output.any(1).tolist() == [row != 5 for row in range(8)]
    assert torch.equal(ours.weight.grad.any(1), part(ours, output).any(1))
    columns = seeded(dl.Embedding1D, 8, 3, 5, group=dist.group.WORLD, gather_output=False)
    assert torch.equal(columns(torch.arange(8)), part(columns, native.weight))


def test_padding_and_seeds_do_not_depend_on_the_layout(ranks):
    ranks(2, padding_on_a_later_shard)


def one_id_under_autocast():
    native = seeded(nn.Embedding, 8, 5, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        output = dl.Embedding1D.from_native_module(native, dist.group.WORLD)(torch.tensor([3]))
    output += 1
    assert torch.equal(output[0], native.weight[3] + 1)


def test_a_gathered_output_keeps_its_dtype_and_may_be_changed(ranks):
    ranks(2, one_id_under_autocast)


def tied():
    native, ids = seeded(nn.Embedding, 7, 4), torch.tensor([0, 6, 3, 4, 4])
    ours = dl.VocabParallelEmbedding1D.from_native_module(native, dist.group.WORLD)
    dl.linear_cross_entropy(ours(ids), ours.weight, ids.flip(0), vocab=ours.vocab).backward()
    dense.cross_entropy(native(ids) @ native.weight.T, ids.flip(0)).backward()
    assert_near(ours.weight.grad, part(ours, native.weight.grad))


def test_tied_to_the_fused_head(ranks):
    ranks(2, tied)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_lost_in_conversion(kind):
    assert not kind.from_native_module(nn.Embedding.from_pretrained(torch.ones(2, 2))).weight.requires_grad
    assert kind(2, 2, init_method=nn.init.ones_).weight.eq(1).all()
    assert copy.deepcopy(kind(2, 2)).weight.tensor_model_parallel
    assert kind(2, 2, device="meta").to_empty(device="cpu").weight.tensor_model_parallel
    with pytest.raises(ValueError, match="sparse"):
        kind.from_native_module(nn.Embedding(2, 2, sparse=True))
