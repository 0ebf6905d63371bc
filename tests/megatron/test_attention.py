"""Our attention on packed rows that are long enough to be cut into runs."""

from tests.megatron.harness import start  # isort: skip

from itertools import pairwise

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType
from torch.utils.flop_counter import FlopCounterMode

from nemo_distloss.models.layers.local import Attention
from tests import dense
from tests.dense import assert_near, leaf

ENDS = [0, 0, 8, 300, 1400, 1400, 1404, 2000, 2600, 2600]


def plain_attention(query, key, value, reach):
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / query.shape[2] ** 0.5
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    weights = scores.masked_fill((distance < 0) | (distance > reach), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1)).flatten(1)


def in_runs(cp, reach):
    attention = Attention(start(cp=cp, window_size=(reach, 0)), AttnMaskType.causal)
    torch.manual_seed(0)
    whole = [leaf(torch.randn(ENDS[-1], heads, 4).double()) for heads in (4, 2, 2)]
    upstream = torch.randn(ENDS[-1], 16).double()
    sequences = [slice(*ends) for ends in pairwise(ENDS)]
    expected = torch.cat([plain_attention(*(x[each] for x in whole), reach) for each in sequences])
    expected.backward(upstream)
    lengths = [each.stop - each.start for each in sequences if each.stop > each.start]
    held = dense.zigzag(lengths, parallel_state.get_context_parallel_rank(), cp)
    inputs = [leaf(x[held]) for x in whole]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counted:
        output = attention(*inputs, None, packed_seq_params=PackedSeqParams("thd", torch.tensor(ENDS)))[:, 0]
    output.backward(upstream[held])
    assert 0 < counted.get_total_flops() <= 4 * 16 * (300**2 + 1100**2 + 600**2 + 600**2) / cp
    assert_near(output, expected[held], 1e-12)
    for ours, theirs in zip(inputs, whole, strict=True):
        assert_near(ours.grad, theirs.grad[held], 1e-12)


@pytest.mark.parametrize(("cp", "reach"), [(2, 5000), (1, 5000), (1, 50), (2, 50)])
def test_a_packed_row_costs_the_squares_of_its_runs(megatron_ranks, cp, reach):
    megatron_ranks(cp, in_runs, cp, reach)
