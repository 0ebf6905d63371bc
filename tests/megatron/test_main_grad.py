"""The fused head adds straight into the ``main_grad`` of Megatron's DDP."""

from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import pytest
import torch

from tests.megatron.harness import VOCABULARY, gpt, gpt_in_ddp, run_schedule, start, text

# isort: split
from megatron.core import parallel_state
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, OptimizerConfig
from megatron.core.tensor_parallel import layers

from examples.focal_loss import focal
from nemo_distloss.losses import HeadUse, Loss, MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep, FusedHead
from nemo_distloss.megatron.batch import gpt_forward
from tests import dense, dense_models
from tests.costs import Costs
from tests.dense import assert_near
from tests.parity import copies, errors, gradients, layout_id
from tests.schedules import SCHEDULES

CHUNK = SCHEDULES["chunk"]
OVERLAP = {"overlap_grad_reduce": True}


def token_mean(weights):
    batch = text(8)
    logits = dense_models.llama(weights, batch["tokens"])[0][..., :VOCABULARY]
    return dense.cross_entropy(logits, batch["labels"], token_weights=batch["loss_mask"])


def micro_batches():
    rows = torch.arange(8).view(parallel_state.get_data_parallel_world_size(), -1, 2)
    return [
        {key: value[part] for key, value in text(8).items()} for part in rows[parallel_state.get_data_parallel_rank()]
    ]


def with_apex(patch):
    """``gradient_accumulation_fusion`` calls one kernel of Apex's, which needs a GPU."""

    def accumulate(inputs, grad, main_grad):
        main_grad += grad.T.float() @ inputs.float()

    patch.setattr(layers, "_grad_accum_fusion_available", True)
    patch.setattr(layers, "fused_weight_gradient_mlp_cuda", SimpleNamespace(wgrad_gemm_accum_fp32=accumulate), False)


class Doubled(MaskedTokenLoss):
    """It changes the head's sum, so its weight cannot be foreseen."""

    def terms(self, batch, output):
        terms = super().terms(batch, output)
        return terms | {"lm_loss": 2 * terms["lm_loss"]}

    def weight(self, term):
        return super().weight(term) / 2


def two_steps(head, loss=None, loss_scale=1.0, **settings):
    with pytest.MonkeyPatch.context() as patch:
        with_apex(patch)
        core, model = gpt_in_ddp(grad_scale_func=lambda value: value * torch.tensor([loss_scale]), **settings)
        batches = micro_batches()
        step = ForwardStep(loss, vocab_size=VOCABULARY, num_microbatches=len(batches), **head)
        for _ in range(2):
            reports = run_schedule(step, model, iter(batches), len(batches), 2)
    model.scale_gradients(torch.tensor(1 / loss_scale))
    loss = step.objective.metrics(step.objective.reduce(reports))["loss"]
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=loss)


@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("fusion", [False, True], ids=["plain", "fusion"])
@pytest.mark.parametrize("ddp", [None, OVERLAP], ids=["after", "overlapped"])
def test_the_scaled_gradient_is_exact(megatron_ranks, head, tied, fusion, ddp):
    results = megatron_ranks(2, two_steps, head, None, 1024.0, tied=tied, ddp=ddp, gradient_accumulation_fusion=fusion)
    assert max(errors(results, token_mean)) < 1e-5


@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"fp16": True, "params_dtype": torch.float16, "loss_scale": 4096.0}, 5e-3),
        ({"bf16": True, "params_dtype": torch.bfloat16, "ddp": {"grad_reduce_in_fp32": False}}, 5e-2),
        ({"loss": Doubled(), "ddp": OVERLAP, "calculate_per_token_loss": True}, 1e-5),
    ],
    ids=["fp16", "main_grad in bf16", "not foreseen"],
)
def test_other_precisions_and_losses(megatron_ranks, head, settings, tolerance):
    assert max(errors(megatron_ranks(2, two_steps, head, **settings), token_mean)) < tolerance


def fused_and_plain_in_one_step(**settings):
    found = []
    for choices in ([False, False, False], [True, False, True]):
        with pytest.MonkeyPatch.context() as patch:
            with_apex(patch)
            core, model = gpt_in_ddp(ddp=OVERLAP, **settings)
            for fused, batch in zip(choices, micro_batches(), strict=False):
                with model.no_sync(), FusedHead(VOCABULARY, fused).on(model):
                    gpt_forward(model, batch).cross_entropy(batch["labels"]).backward()
        found.append(core.shared_embedding_or_output_weight() if settings["tied"] else core.output_layer.weight)
    assert_near(found[1].main_grad, found[0].main_grad)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("fusion", [False, True])
def test_no_gradient_is_lost_when_only_some_micro_batches_fuse(megatron_ranks, tied, fusion):
    megatron_ranks(1, fused_and_plain_in_one_step, tied=tied, gradient_accumulation_fusion=fusion)


def forward_by_hand(model, **head):
    output, loss_func = ForwardStep(vocab_size=VOCABULARY, num_microbatches=1, **head)(iter([text(8)]), model)
    return loss_func(output)[0]


def never_back_propagated():
    core, model = gpt_in_ddp(bf16=True, params_dtype=torch.bfloat16)
    plain, other = torch.optim.SGD(core.parameters(), 0.1), torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    weight = core.output_layer.weight
    with pytest.MonkeyPatch.context() as patch:  # the optimizer tells dtypes by the names of CUDA's tensor types
        patch.setattr(torch.nn.Parameter, "type", lambda _: "torch.cuda.BFloat16Tensor", raising=False)
        config = OptimizerConfig(bf16=True, clip_grad=0)
        mixed = Float16OptimizerWithFloat16Params(torch.optim.SGD([weight], 0.1), config, None, None)
    forward_by_hand(model, **CHUNK)
    for step in (model.finish_grad_sync, plain.step, mixed.step):
        with pytest.raises(RuntimeError, match=r"1 micro-batch.* never back-propagated"):
            step()
    other.step()
    model.zero_grad_buffer()
    forward_by_hand(model, **CHUNK).backward()
    model.finish_grad_sync()
    plain.step()
    assert not {"finish_grad_sync", "zero_grad_buffer"} & set(vars(model))


def test_a_forward_without_its_backward_raises_before_the_optimizer_steps(megatron_ranks):
    megatron_ranks(1, never_back_propagated)


def unusual_backward_passes():
    core, model = gpt_in_ddp()
    main_grad = core.output_layer.weight.main_grad
    forward_by_hand(model, schedule="keep").backward()
    expected = main_grad.clone()

    for zero in (lambda: model.zero_grad_buffer(), model.zero_grad_buffer, main_grad.zero_):
        loss = forward_by_hand(model, **CHUNK)
        zero()  # after forward, as some loops do
        loss.backward()
        model.finish_grad_sync()
        assert_near(main_grad, expected)

    model.zero_grad_buffer()
    loss = forward_by_hand(model, **CHUNK)
    loss.backward(retain_graph=True)
    (3 * loss).backward()
    assert_near(main_grad, 4 * expected)

    with pytest.raises(ValueError, match=r"was rescaled .* must be 1, got 0\.5"):
        (forward_by_hand(model, **CHUNK) / 2).backward()


def test_backward_checks_what_forward_added(megatron_ranks):
    megatron_ranks(1, unusual_backward_passes)


def scaled_on_the_way(factor):
    core, model = gpt_in_ddp()
    batches = micro_batches()
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=len(batches), chunk_size=1)

    def scaling_step(*arguments):
        output, loss_func = step(*arguments)

        def scaled(output):
            loss, *rest = loss_func(output)
            return loss * factor, *rest

        return output, scaled

    reports = run_schedule(scaling_step, model, iter(batches), len(batches), 2)
    assert step._head._scale_check.has_failed
    model.scale_gradients(torch.tensor(1 / factor))
    loss = step.objective.metrics(step.objective.reduce(reports))["loss"]
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=loss)


@pytest.mark.parametrize("factor", [0.3, 1024])
def test_auto_serves_a_program_that_scales_the_loss_itself(megatron_ranks, factor):
    assert max(errors(megatron_ranks(2, scaled_on_the_way, factor), token_mean)) < 1e-5


def scaled_only_later():
    _, model = gpt_in_ddp()
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=1, chunk_size=1)
    output, loss_func = step(iter([text(8)]), model)
    loss_func(output)[0].backward()
    output, loss_func = step(iter([text(8)]), model)
    with pytest.raises(ValueError, match=r"was rescaled .* must be 1, got 2"):
        (2 * loss_func(output)[0]).backward()


def test_a_forecast_that_has_come_true_is_asserted_from_then_on(megatron_ranks):
    megatron_ranks(1, scaled_only_later)


def with_a_hook_on_the_weight(head):
    core, model = gpt_in_ddp()
    weight = core.output_layer.weight
    forward_by_hand(model, **head).backward()
    expected = 3 * weight.main_grad
    model.zero_grad_buffer()
    weight.register_hook(lambda grad: 3 * grad)
    forward_by_hand(model, **head).backward()
    assert_near(weight.main_grad, expected)


@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
def test_a_hook_on_the_weight_sees_its_gradient(megatron_ranks, head):
    megatron_ranks(1, with_a_hook_on_the_weight, head)


def what_a_step_says_and_waits_for():
    _, model = gpt_in_ddp()
    step, batches = ForwardStep(vocab_size=VOCABULARY, num_microbatches=4, chunk_size=1), micro_batches()
    with redirect_stdout(StringIO()) as said, Costs() as found:
        run_schedule(step, model, iter(batches), 4, 2)
    rows = batches[0]["loss_mask"].sum()
    line = f"The fused head uses schedule='chunk': 0.0 MiB beyond the gradients, for {rows} tokens."
    assert said.getvalue().splitlines() == [line]
    assert "nonzero" not in found.operators


def test_a_step_names_its_schedule_once_and_knows_its_rows_ahead(megatron_ranks):
    megatron_ranks(1, what_a_step_says_and_waits_for)


def cost_at_llama_3s_size(length, rows):
    """The decoder is left out: its hidden states are handed to the output layer."""
    core = gpt(start())
    with torch.device("meta"):
        weight = core.output_layer.weight = torch.nn.Parameter(torch.empty(131072, 4096, dtype=torch.bfloat16))
        weight.main_grad, weight.grad_added_to_main_grad = torch.empty(weight.shape), False
        hidden = torch.empty(length, rows, 4096, dtype=torch.bfloat16, requires_grad=True)
        batch = {"labels": torch.empty(rows, length).long(), "loss_mask": torch.empty(rows, length)}
    core.forward = lambda labels: core.compute_language_model_loss(labels, core.output_layer(hidden)[0])
    step = ForwardStep(
        skip_ignored=False, num_microbatches=1, get_batch=next, forward=lambda model, _: model(labels=batch["labels"])
    )
    with Costs() as found:
        output, loss_func = step(iter([batch]), core)
        loss_func(output)[0].backward()
    assert found.multiplications == pytest.approx(3 * hidden.numel() * 131072)
    assert found.peak - hidden.nbytes / 2**20 <= 1024 - 64
    assert weight.grad is None


@pytest.mark.parametrize("shape", [{"length": 8192, "rows": 1}, {"length": 8192, "rows": 10}], ids=layout_id)
def test_the_step_driver_needs_three_products_and_under_a_gib(megatron_ranks, shape):
    megatron_ranks(1, cost_at_llama_3s_size, **shape)


def after_autograd_grad(head, of_weight, tied):
    """As a program that logs each loss's gradient norm does."""
    core, model = gpt_in_ddp(tied=tied)
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=4, **head)
    weight = core.shared_embedding_or_output_weight() if tied else core.output_layer.weight
    target = weight if of_weight else core.decoder.final_layernorm.weight
    found = []

    def forward_step(*arguments):
        output, loss_func = step(*arguments)

        def probing(output):
            loss, *rest = loss_func(output)
            found.extend(torch.autograd.grad(loss / 4, target, retain_graph=True))
            return loss, *rest

        return output, probing

    reports = run_schedule(forward_step, model, iter(micro_batches()), 4, 2)
    assert_near(sum(found), target.main_grad, 1e-5)
    loss = step.objective.metrics(step.objective.reduce(reports))["loss"]
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=loss)


@pytest.mark.parametrize("head", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize(("of_weight", "tied"), [(False, False), (True, False), (True, True)])
def test_autograd_grad_returns_the_gradient_and_leaves_main_grad_alone(megatron_ranks, head, of_weight, tied):
    assert max(errors(megatron_ranks(1, after_autograd_grad, head, of_weight, tied), token_mean)) < 1e-5


class Focal(Loss):
    head_use = HeadUse("focal")

    def counts(self, batch):
        return {"focal": batch["loss_mask"].sum()}

    def terms(self, batch, output):
        return {"focal": output.sum_over_tokens(focal, batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)).loss}


class Undeclared(Focal):
    def terms(self, batch, output):
        return super().terms(batch, output)


class Rescaling(Focal):
    """It breaks its promise about the term."""

    head_use = HeadUse("focal")

    def terms(self, batch, output):
        return {"focal": 2 * super().terms(batch, output)["focal"]}

    def weight(self, term):
        return 0.5


def dense_focal(weights):
    batch = text(8)
    logits = dense_models.llama(weights, batch["tokens"])[0][..., :VOCABULARY]
    losses = dense.cross_entropy(logits, batch["labels"], reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses)[batch["loss_mask"]].mean()


@pytest.mark.parametrize("loss", [Focal(), Undeclared(), Rescaling()], ids=lambda loss: type(loss).__name__)
def test_a_users_loss_is_exact_whatever_it_declares(megatron_ranks, loss):
    assert max(errors(megatron_ranks(2, two_steps, {"chunk_size": 4}, loss, 8.0), dense_focal)) < 1e-5


def added_during_forward(loss):
    core, model = gpt_in_ddp()
    forward_by_hand(model, loss=loss, **CHUNK)
    was_added = bool(core.output_layer.weight.main_grad.any())
    model.zero_grad_buffer()
    return was_added


def test_a_users_loss_gets_the_fast_path_by_declaring_it_beside_its_terms(megatron_ranks):
    losses = MaskedTokenLoss(), Focal(), Undeclared(), Doubled()
    assert [megatron_ranks(1, added_during_forward, loss)[0] for loss in losses] == [True, True, False, False]


def breaking_a_promise(use, message):
    loss = Focal()
    loss.head_use = use
    with pytest.raises(ValueError, match=message):
        forward_by_hand(gpt_in_ddp()[1], loss=loss)


def no_tokens(batch):
    return 0 * batch["loss_mask"]


def test_a_wrong_head_use_raises(megatron_ranks):
    megatron_ranks(1, breaking_a_promise, HeadUse("focl"), "head_use names the term 'focl'")
    megatron_ranks(1, breaking_a_promise, HeadUse(weights=no_tokens), "head_use.* had 0 unmasked tokens")
