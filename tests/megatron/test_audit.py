"""``audit`` around a stock forward step."""

from functools import partial

import pytest
import torch

from tests.megatron.harness import gpt_in_ddp, micro_batches, run_schedule, text

# isort: split
from megatron.core import parallel_state

from nemo_distloss.megatron import ForwardStep, audit


def plain_metrics(masks):
    """From every token's own weight in a mean of means. Each row of ``masks`` is a micro-batch."""
    weights = torch.cat([torch.full((int(row.sum()),), 1 / max(1, row.sum().item())).double() for row in masks])
    share = weights.sum() ** 2 / weights.square().sum() / len(weights)
    return {"audit/weight_ratio": (weights.max() / weights.min()).item(), "audit/effective_share": share.item()}


def summed(loss_mask, losses):
    total, count = (losses * loss_mask).sum(), loss_mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def averaged(loss_mask, losses):
    mean = (losses * loss_mask).sum() / loss_mask.sum()
    return mean, {"lm loss": mean.item()}


def stock_step(loss_func, batches, model):
    batch = next(batches)
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return losses, partial(loss_func, batch["loss_mask"])


def audited(loss_func, per_token):
    _, model = gpt_in_ddp(calculate_per_token_loss=per_token)
    ours = micro_batches(text(8))[parallel_state.get_data_parallel_rank() :: 2]
    stock, grads = partial(stock_step, loss_func), []
    for step in (stock, *[audit(stock, num_microbatches=2)] * 2):
        reports = run_schedule(step, model, iter(ours), 2, 2)
        grads.append(model.buffers[0].grad_data.clone())
    assert torch.equal(grads[0], grads[2])
    sums = {name: sum(report[name] for report in reports) for name in reports[0] if name != "lm loss"}
    return {name: (total / count).item() for name, (total, count) in sums.items()}


@pytest.mark.parametrize(("loss_func", "per_token"), [(summed, False), (summed, True), (averaged, False)])
def test_it_reports_the_weights_and_changes_nothing(megatron_ranks, loss_func, per_token):
    expected = plain_metrics(text(8)["loss_mask"].view(1 if per_token else 4, -1))
    assert megatron_ranks(2, audited, loss_func, per_token) == [pytest.approx(expected)] * 2


def test_our_own_step_has_nothing_to_audit():
    with pytest.raises(TypeError, match="audit is for a stock forward step"):
        audit(ForwardStep())
