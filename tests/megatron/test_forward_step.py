import subprocess
import sys
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.megatron.harness import LENGTH, VOCABULARY, gpt, gpt_in_ddp, run_schedule, start, text

# isort: split
from megatron.core import parallel_state

from nemo_distloss.losses import MaskedTokenLoss, sequence_sums
from nemo_distloss.losses.batch import MicroBatch
from nemo_distloss.megatron import ForwardStep, FusedHead, Objective
from nemo_distloss.megatron.batch.slicing import with_cu_seqlens_argmin
from tests import dense, dense_models
from tests.dense import assert_near, leaf
from tests.parity import copies, errors, gradients, layout_id
from tests.schedules import SCHEDULES

EXPERTS = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1}


def one_step(claimed=None, head=None, **settings):
    core, model = gpt_in_ddp(**settings)
    rows = torch.arange(8).view(parallel_state.get_data_parallel_world_size(), -1, 2)[
        parallel_state.get_data_parallel_rank()
    ]
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=claimed or len(rows), fused_head=True, **(head or {}))
    for _ in range(2):
        batches = ({key: value[indices] for key, value in text(8).items()} for indices in cycle(rows))
        reports = run_schedule(step, model, batches, len(rows), 2)
    loss = step.objective.metrics(step.objective.reduce(reports))["loss"] if reports else None
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=loss)


def objective(weights):
    batch = text(8)
    logits, extras = zip(*(dense_models.llama(weights, tokens) for tokens in batch["tokens"].split(2)), strict=True)
    loss = dense.cross_entropy(torch.cat(logits)[..., :VOCABULARY], batch["labels"], token_weights=batch["loss_mask"])
    auxiliary = sum(0.5 * balance + 0.1 * z for pool in extras for balance, z in pool) / 4 + 0 * loss
    return loss + (auxiliary - auxiliary.detach())  # they are trained on, but are no part of the reported loss


@pytest.mark.parametrize(
    "layout",
    [{}, {"tp": 2}, {"pp": 2}, {"cp": 2, "calculate_per_token_loss": True}, {"ep": 2, **EXPERTS}, {"cp": 2, **EXPERTS},
     {"tp": 2, "calculate_per_token_loss": True, **EXPERTS}, {"cp": 2, "calculate_per_token_loss": True, **EXPERTS}],
    ids=layout_id,
)  # fmt: skip
@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
def test_the_gradient_is_exact(megatron_ranks, layout, head):
    assert max(errors(megatron_ranks(2, one_step, head=head, **layout)[::-1], objective)) < 1e-5


def miscounted(claimed):
    with pytest.raises(RuntimeError, match=f"ran 4 micro-batches, and num_microbatches was {claimed}"):
        one_step(claimed)


@pytest.mark.parametrize("claimed", [2, 8])
def test_a_wrong_number_of_micro_batches_raises(megatron_ranks, claimed):
    megatron_ranks(1, miscounted, claimed)


def gradient_with_other(key, **settings):
    """The gradients of two steps whose ``key`` differs only in the last positions, which are padding."""
    found, padding = [], (torch.arange(LENGTH) >= LENGTH - 5).repeat(4, 1)
    for filler in (0, 1):
        core, model = gpt_in_ddp(**settings)
        batch = text(4) | {"loss_mask": ~padding, "padding_mask": padding}
        batch[key] = batch[key].masked_fill(padding, filler)
        run_schedule(ForwardStep(vocab_size=VOCABULARY, num_microbatches=1), model, iter([batch]), 1, 4)
        found.append(torch.cat([parameter.main_grad.flatten() for parameter in core.parameters()]))
    assert_near(*found)


def test_padding_reaches_no_router(megatron_ranks):
    megatron_ranks(2, gradient_with_other, "tokens", tp=2, **EXPERTS)


def test_multi_token_prediction_gets_the_loss_mask(megatron_ranks):
    megatron_ranks(1, gradient_with_other, "labels", mtp_num_layers=1, mtp_loss_scaling_factor=0.3)


def mean_of_means(layout):
    """Token losses [4] and [1, 1, 1], as two micro-batches or on two ranks."""
    config, objective = start(**layout), Objective(MaskedTokenLoss())
    parts = [leaf(torch.tensor([[4.0]])), leaf(torch.ones(1, 3))][dist.get_rank() :: dist.get_world_size()]
    batches = [{"loss_mask": torch.ones_like(part)} for part in parts]
    objective.count(batches, config)
    outputs = [objective.loss_func(batch, part, config) for batch, part in zip(batches, parts, strict=True)]
    sum(value / count / 2 for value, count, _ in outputs).backward()  # the schedule's M, or DDP's ranks
    assert all((part.grad == 0.25).all() for part in parts)
    assert objective.metrics(objective.reduce([report for *_, report in outputs]))["loss"] == 1.75


@pytest.mark.parametrize(("size", "layout"), [(1, {}), (2, {}), (2, {"cp": 2})])
def test_mean_of_means(megatron_ranks, size, layout):
    megatron_ranks(size, mean_of_means, layout)


def test_a_batch_that_changes_after_it_was_counted_is_refused():
    objective = Objective(MaskedTokenLoss())
    objective.count([{"loss_mask": torch.ones(1, 3)}], None)
    with pytest.raises(ValueError, match="must not change between being counted"):
        objective.loss_func({"loss_mask": torch.eye(3)[:1]}, torch.ones(1, 3))


def output_layer_is_seen_after_its_pre_hooks():
    model, batch = gpt(start()), text(2)
    call = partial(model, batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    model.output_layer.register_forward_pre_hook(lambda layer, _: setattr(layer.weight, "data", layer.weight.data * 0))
    with FusedHead(VOCABULARY, fused=True).on(model):
        assert_near(call().cross_entropy(batch["labels"]), 3.61092)  # ln 37
    for name, value in {"defer_embedding_wgrad_compute": True, "mtp_num_layers": 1}.items():
        before = getattr(model.config, name)
        setattr(model.config, name, value)
        with pytest.raises(ValueError, match=name), FusedHead(fused=True).on(model):
            call()
        with pytest.raises(ValueError, match=f"need the fused head.*{name}"), FusedHead(schedule="keep").on(model):
            call()
        setattr(model.config, name, before)
    with pytest.raises(ValueError, match="fused_head is false"):
        FusedHead(fused=False, chunk_size=8)


def test_the_head_waits_for_pre_hooks_and_names_its_obstacles(megatron_ranks):
    megatron_ranks(1, output_layer_is_seen_after_its_pre_hooks)


@pytest.mark.slow
def test_the_example_trains_without_nemo():
    example = Path(__file__).parents[2] / "examples/megatron_core.py"
    program = f"""
import runpy, sys, torch
module = runpy.run_path({str(example)!r})
torch.cuda.is_available() or module["cpu"].enable()
torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
assert module["train"]()["accuracy"] > 0.9
assert "nemo" not in sys.modules
"""
    assert (
        "step 40"
        in subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout
    )


def packed_batch_as_the_loss_sees_it():
    _, model = gpt_in_ddp()
    whole = text(1) | {"cu_seqlens": torch.tensor([[0, 6, LENGTH, -1, -1]])}
    seen = []

    class Watching(MaskedTokenLoss):
        def terms(self, batch, output):
            seen.append(batch["cu_seqlens"].tolist())
            return super().terms(batch, output)

    run_schedule(ForwardStep(Watching(), num_microbatches=1), model, iter([whole]), 1, 1)
    assert seen == [whole["cu_seqlens"].tolist()]
    on_device = with_cu_seqlens_argmin(MicroBatch({key: value.to("meta") for key, value in whole.items()}), whole)
    assert sequence_sums(on_device["loss_mask"], on_device).shape == (2,)


def test_a_packed_batch_keeps_its_padding_and_needs_no_wait(megatron_ranks):
    megatron_ranks(1, packed_batch_as_the_loss_sees_it)
