"""What a model does with its output layer, and how the head follows it."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.megatron.harness import (
    LENGTH,
    VOCABULARY,
    dense_mean,
    gpt,
    gpt_in_ddp,
    micro_batches,
    run_schedule,
    sequences_of,
    since,
    start,
    text,
    trained_on,
)

# isort: split
from nemo_distloss.megatron import ForwardStep, FusedHead
from nemo_distloss.megatron.weights import initialise
from tests import dense
from tests.dense import assert_near, leaf
from tests.parity import assert_exact
from tests.schedules import SCHEDULES


def call(model, batch, **options):
    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"], **options)


def seen_during_forward():
    core, model = gpt_in_ddp()
    seen = []
    core.decoder.register_forward_pre_hook(lambda *_: seen.append({*vars(core), *vars(core.output_layer)}))
    call(model, text(2))
    with FusedHead(fused=True).on(model):
        assert call(model, text(2)).hidden.shape == (2, LENGTH, 16)
        assert model(text(2)["tokens"], text(2)["position_ids"], None).shape[-1] == 48
        with pytest.raises(ValueError, match="given labels and an output_processor"):
            call(model, text(2), output_processor=print)
    assert seen[1] - seen[0] == {"forward"}
    assert "forward" not in vars(core.output_layer)


@since(18)
def test_the_head_goes_in_as_the_output_processor(megatron_ranks):
    megatron_ranks(1, seen_during_forward)


def attributes_after_steps(**settings):
    core, model = gpt_in_ddp(**settings)
    owners = [*model.modules(), *model.parameters(), core.config, *model.bucket_groups]

    def callables():
        return [{name: value for name, value in vars(each).items() if callable(value)} for each in owners]

    def hooks():
        return [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()]

    before = callables(), hooks()
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=2, schedule="chunk", chunk_size=4)
    for trains in (True, False):
        model.train(trains)
        run_schedule(step, model, iter(micro_batches(text(4))), 2, 2, forward_only=not trains)
        assert (callables(), hooks()) == before


@pytest.mark.parametrize(
    "settings", [{}, {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.3}, {"num_moe_experts": 4}], ids=str
)
def test_nothing_stays_replaced_after_a_step(megatron_ranks, settings):
    megatron_ranks(1, attributes_after_steps, **settings)


def past_the_hooks(model, batch):
    return model.module.forward(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])


def test_a_direct_call_of_forward_still_gives_a_head(megatron_ranks):
    results = megatron_ranks(
        1, trained_on, micro_batches(text(4)), step={"forward": past_the_hooks, "fused_head": True}
    )
    assert_exact(results, lambda weights: dense_mean(weights, sequences_of(text(4))))


class Strict(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, tokens, positions, mask, labels=None):
        return self.module(tokens, positions, mask, labels=labels)


def in_a_strict_wrapper():
    output, _ = ForwardStep(num_microbatches=1)(iter([text(2)]), Strict(gpt(start())))
    assert output.hidden.shape == (2, LENGTH, 16)


def test_a_wrapper_need_not_pass_the_processor_on(megatron_ranks):
    megatron_ranks(1, in_a_strict_wrapper)


@since(18)
@pytest.mark.parametrize("fused", [True, False])
def test_mups_output_scale(megatron_ranks, fused):
    settings = {"use_mup": True, "mup_output_mult": 0.25, "mup_attn_scale_power": 0.5, "tp": 2}
    results = megatron_ranks(2, trained_on, micro_batches(text(4)), step={"fused_head": fused}, **settings)
    assert_exact(results, lambda weights: dense_mean(weights, sequences_of(text(4)), scale=0.25))


def with_fp32_logits(options):
    """Logits of about 50, where bf16 has steps of 0.25."""
    core = gpt(start(bf16=True, params_dtype=torch.bfloat16)).bfloat16()
    core.output_layer.output_dtype = torch.float32  # as GPTModel's logit_dtype does, in the releases that have it
    torch.nn.init.normal_(core.output_layer.weight, std=6)
    batch = text(2)
    with FusedHead(VOCABULARY, True, **options).on(core):
        head = call(core, batch)
    loss = head.cross_entropy(batch["labels"])
    hidden, weight = leaf(head.hidden, torch.float64), leaf(head.source.weight, torch.float64)
    expected = dense.cross_entropy((hidden @ weight.T)[..., :VOCABULARY], batch["labels"])
    assert loss.item() == pytest.approx(expected.item(), 1e-6)
    grads = (
        torch.autograd.grad(loss, [head.hidden, head.source.weight]),
        torch.autograd.grad(expected, [hidden, weight]),
    )
    for found, wanted in zip(*grads, strict=True):
        assert (found - wanted).norm() < 4e-3 * wanted.norm()


@pytest.mark.parametrize("options", SCHEDULES.values(), ids=SCHEDULES)
def test_fp32_logits_are_not_rounded(megatron_ranks, options):
    megatron_ranks(1, with_fp32_logits, options)


def marked_as_fsdp():
    for mark in (
        lambda core, model: setattr(model.ddp_config, "use_megatron_fsdp", True),
        lambda core, model: setattr(core.output_layer.weight, "__fsdp_param__", True),
    ):
        core, model = gpt_in_ddp()
        mark(core, model)
        with pytest.raises(ValueError, match="FSDP frees the weight"), FusedHead(fused=True).on(model):
            call(model, text(2))
        outputs = []
        core.register_forward_hook(lambda *arguments, outputs=outputs: outputs.append(arguments[-1]))
        with FusedHead().on(model):
            assert call(model, text(2)).source.logits is outputs[0]  # which is where FSDP hooks its backward pass


def test_fsdp_is_found_where_it_is_set(megatron_ranks):
    megatron_ranks(1, marked_as_fsdp)


def under_torchs_fsdp(shards):
    core = gpt(start())
    initialise(core, 1, VOCABULARY)
    if shards:
        shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
        for module in (*core.decoder.layers, core):
            shard(module)
    ours = micro_batches(text(8))[dist.get_rank() :: dist.get_world_size()]
    step, batches = ForwardStep(vocab_size=VOCABULARY, num_microbatches=len(ours)), iter(ours)
    for _ in ours:
        output, loss_func = step(batches, core)
        (loss_func(output)[0] / len(ours)).backward()
    grads = [each.grad.full_tensor() if shards else each.grad for each in core.parameters()]
    return SimpleNamespace(grad=torch.cat([grad.flatten() for grad in grads]))


def test_the_gradient_under_torchs_fsdp_is_that_of_one_rank(megatron_ranks):
    assert_near(megatron_ranks(2, under_torchs_fsdp, True)[0].grad, megatron_ranks(1, under_torchs_fsdp, False)[0].grad)
