"""A ``DTensor`` as the weight or the logits, and the fused head under FSDP2, on real ranks."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import nemo_distloss as dl
from tests import dense
from tests.dense import assert_near, leaf


def sharded(tensor, mesh, *placements):
    return distribute_tensor(tensor.detach(), mesh, placements).requires_grad_()


def assert_same(actual, expected, inputs, wholes):
    assert_near(actual, expected, 1e-10)
    upstream = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, wholes, upstream, retain_graph=True)
    for given, grad, whole in zip(inputs, torch.autograd.grad(actual, inputs, upstream), wanted, strict=True):
        assert getattr(grad, "placements", None) == getattr(given, "placements", None)
        assert_near(grad.full_tensor() if isinstance(grad, DTensor) else grad, whole, 1e-10)


def parity(columns, size):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    wholes = [leaf(torch.randn(shape), torch.float64) for shape in ((2, 6, 5), (columns, 5), (columns,))]
    padded = torch.nn.functional.linear(*wholes)
    logits, teacher = padded[..., :size], torch.randn_like(padded)
    labels = torch.randint(logits.shape[-1], (2, 6)).masked_fill(torch.rand(2, 6) < 0.3, -100)
    vocab = {} if size is None else {"vocab": dl.Vocab(size)}
    for placement in (None, Replicate(), Shard(1)):
        hidden = leaf(wholes[0]) if placement is None else sharded(wholes[0], mesh, placement)
        weight, bias = (sharded(whole, mesh, Shard(0)) for whole in wholes[1:])
        actual = dl.linear_cross_entropy(hidden, weight, labels, bias=bias, **vocab)
        assert_same(actual, dense.cross_entropy(logits, labels), [hidden, weight, bias], wholes)
    given = sharded(padded, mesh, Shard(2))
    actual = dl.token_log_probs(given, labels, entropy=True, **vocab).entropy
    assert_same(actual, dense.log_probs_and_entropy(logits, labels)[1], [given], [padded])
    actual = dl.divergence(given, sharded(teacher, mesh, Shard(2)), **vocab)
    assert_same(actual, dense.divergence(logits, teacher[..., :size]), [given], [padded])
    actual = dl.vocab_parallel_log_softmax(given, **vocab).full_tensor()[..., :size]
    assert_same(actual, logits.log_softmax(-1), [given], [padded])


@pytest.mark.parametrize(("size", "columns", "real"), [(2, 37, None), (2, 48, 37), (3, 4, None), (1, 9, None)])
def test_the_mesh_is_the_group_and_the_gradient_is_a_dtensor(ranks, size, columns, real):
    ranks(size, parity, columns, real)


def refusals():
    mesh, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))
    hidden, weight, labels = torch.ones(4, 6), torch.ones(8, 6), torch.zeros(4).long()
    split = sharded(weight, mesh, Shard(0))
    for other in [
        sharded(weight, mesh, Shard(1)),
        sharded(weight, mesh, Replicate()),
        sharded(weight, grid, *[Shard(0)] * 2),
    ]:
        with pytest.raises(
            ValueError, match=f"weight must be sharded over the vocabulary.*{re.escape(str(other.placements))}"
        ):
            dl.linear_cross_entropy(hidden, other, labels)
    for other in [sharded(hidden, mesh, Shard(0)), DTensor.from_local(hidden, mesh, [Partial()])]:
        with pytest.raises(ValueError, match="logits must be sharded over the vocabulary"):
            dl.cross_entropy(other, labels)
    with pytest.raises(ValueError, match=r"hidden must be the same on every rank.*Under FSDP2"):
        dl.linear_cross_entropy(hidden + dist.get_rank(), split, labels)
    with pytest.raises(ValueError, match="vocab's group has the ranks"):
        dl.linear_cross_entropy(hidden, split, labels, vocab=dl.Vocab(group=None))
    with pytest.raises(ValueError, match="overwrite_logits is not safe for a DTensor"):
        dl.cross_entropy(sharded(hidden, mesh, Shard(1)), labels, overwrite_logits=True)
    with pytest.raises(TypeError, match="hidden must be a plain tensor"):
        dl.linear_cross_entropy(sharded(hidden, mesh, Replicate()), weight, labels)
    with pytest.raises(TypeError, match="labels must be a plain tensor"):
        dl.linear_cross_entropy(hidden, split, distribute_tensor(labels, mesh, [Replicate()]))


def test_other_placements_are_refused_by_name(ranks):
    ranks(2, refusals)


def under_fsdp2(code, tied):
    import transformers

    documented = {}
    exec(code, documented)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=37, tie_word_embeddings=tied, **sizes)
    model, whole = (transformers.LlamaForCausalLM(config).double() for _ in range(2))
    whole.load_state_dict(model.state_dict())
    ids = torch.randint(37, (4, 9))
    labels = ids.roll(-1, 1).masked_fill(torch.rand(4, 9) > torch.linspace(0.2, 1, 4)[:, None], -100)
    dense.cross_entropy(whole(ids).logits, labels).backward()
    rows = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    documented["sharded"](model)(ids[rows], labels[rows]).backward()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert_near(ours.grad.full_tensor(), expected.grad, 1e-6)


@pytest.mark.parametrize("tied", [True, False])
def test_the_documented_model_under_fsdp2(ranks, tied):
    pytest.importorskip("transformers")
    page = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "fully_shard" in block)
    ranks(2, under_fsdp2, code, tied)
