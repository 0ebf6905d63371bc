"""The audit's figures are those of the weights that NeMo's own loss trains with."""

import pytest
import torch
from torch.utils.data import default_collate

from nemo_distloss.nemo import DistLossAudit
from tests.megatron.test_audit import plain_metrics
from tests.nemo.harness import run, text_samples
from tests.nemo.test_gpt import PER_TOKEN
from tests.parity import layout_id, whole


def auditing():
    return [DistLossAudit()]


@pytest.mark.parametrize("layout", [{"dp": 2, "mbs": 2}, {"cp": 2}, {"pp": 2, "vp": 2}, PER_TOKEN], ids=layout_id)
def test_the_audit_measures_and_changes_nothing(megatron_ranks, layout):
    results = run(megatron_ranks, layout, auditing)
    mask = default_collate(text_samples())["loss_mask"]
    slices = mask.view(8 // layout.get("mbs", 1), -1)
    if "cp" in layout:
        slices = torch.cat([mask.view(8, 4, 4)[:, quarters].flatten(1) for quarters in ([0, 3], [1, 2])])
    expected = plain_metrics(mask.view(1, -1) if layout == PER_TOKEN else slices)
    for result in results:
        assert {name: result.logged[name] for name in expected} == pytest.approx(expected)
    if "dp" in layout:
        torch.testing.assert_close(
            whole(results, "grads"), whole(run(megatron_ranks, layout, list), "grads"), rtol=0, atol=0
        )
