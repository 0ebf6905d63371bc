import os

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from nemo.lightning.megatron_parallel import MaskedTokenLossReduction

import nemo_distloss as dl
from nemo_distloss.cli.check import check_rank
from nemo_distloss.cli.main import main
from tests.nemo.harness import hand_world_to_lightning

STOCK = "nemo.lightning.megatron_parallel.MaskedTokenLossReduction"


@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs four GPUs, or none")
@pytest.mark.slow
def test_the_command_starts_its_own_ranks(capsys):
    assert main(["check", "--tp", "2", "--cp", "2", "--ep", "2"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in ("torch 2.", "kernel: ", "TP 2, CP 2, EP 2", "MoeLayer", "rows match"))
    assert all(name in output for name in ("linear_divergence", "log_probs_at", "PolicyLoss", "DistillationLoss"))


def checked(sizes, loss=None, per_token=False, callback=True, step=False):
    os.environ["WORLD_SIZE"] = str(hand_world_to_lightning())
    result = check_rank(sizes, loss, per_token, callback, step=step)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # for the pool to close
    return result


def with_a_broken_op():
    original = dl.dist_cross_entropy
    dl.dist_cross_entropy = lambda *args, **kwargs: original(*args, **kwargs, cp_grad="mean")
    result = checked({"cp": 2})
    dl.dist_cross_entropy = original
    return result


def test_a_wrong_gradient_is_a_mismatch(megatron_ranks):
    result = megatron_ranks(2, with_a_broken_op)[0]
    assert result["failed"]
    assert [line.split(",")[0] for line in result["text"].splitlines() if "MISMATCH" in line] == ["dist_cross_entropy"]


class StrayCp(MaskedTokenLossReduction):
    factor = staticmethod(parallel_state.get_context_parallel_world_size)

    def forward(self, batch, forward_out):
        total, *rest = super().forward(batch, forward_out)
        return total * self.factor(), *rest


class StrayDp(StrayCp):
    factor = staticmethod(lambda: 1 / parallel_state.get_data_parallel_world_size())


@pytest.mark.parametrize(
    ("loss", "sizes", "options", "verdict"),
    [
        (STOCK, {"dp": 2}, {}, "mean of means"),
        (STOCK, {"cp": 2}, {"per_token": True}, None),
        (f"{__name__}.StrayCp", {"cp": 2}, {"per_token": True}, "multiplied by CP"),
        (f"{__name__}:StrayDp", {"dp": 2}, {}, "divided by DP"),
        ("nemo_distloss.MaskedTokenLossReduction", {"tp": 2, "pp": 2}, {}, None),
        ("nemo_distloss.MaskedTokenLossReduction", {"dp": 2}, {"callback": False}, "mean of means"),
        ("examples.focal_loss.FocalLoss", {"dp": 2, "cp": 2}, {}, None),
        ("tests.megatron.test_audit.summed", {"dp": 2}, {}, "mean of means"),
        ("tests.megatron.test_audit.summed", {"cp": 2}, {"per_token": True}, None),
        ("tests.megatron.test_audit.averaged", {"pp": 2}, {}, "mean of means"),
    ],
)
def test_any_masked_token_loss(megatron_ranks, loss, sizes, options, verdict):
    result = megatron_ranks(2 ** len(sizes), checked, sizes, loss, **options)[0]
    assert result["failed"] == (verdict is not None)
    assert (verdict or "The gradient does not depend on the layout.") in result["text"]


@pytest.mark.parametrize("sizes", [{"dp": 2, "cp": 2}, {"tp": 2, "pp": 2}], ids=str)
def test_a_step_that_is_cut_anew(megatron_ranks, sizes):
    result = megatron_ranks(4, checked, sizes, per_token="tp" in sizes, step=True)[0]
    assert "All 4 rows match." in result["text"]
