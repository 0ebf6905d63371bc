"""Where another library computes the same thing, we get its result."""

from types import SimpleNamespace

import pytest
import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss, LigerFusedLinearJSDLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch.nn.functional import normalize
from transformers import DeepseekV3Config, MixtralConfig, Qwen3MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock
from trl import CPOTrainer, DPOTrainer, ORPOTrainer

from nemo_distloss import Head, linear_divergence
from nemo_distloss.losses import PolicyLoss, in_batch_losses, preference_losses
from nemo_distloss.moe import ExpertBias, Experts, MoeLayer, TopKRouter
from tests.dense import assert_near, leaf


def assert_same_function(ours, theirs, inputs, their_inputs=None):
    upstream = torch.randn_like(theirs)
    assert_near(ours, theirs)
    expected = torch.autograd.grad(theirs, their_inputs or inputs, upstream, retain_graph=True)
    assert_near(
        *(torch.cat([g.flatten() for g in grads]) for grads in (torch.autograd.grad(ours, inputs, upstream), expected))
    )


@pytest.mark.parametrize(
    ("kind", "smoothing"),
    [
        ("sigmoid", 0.0),
        ("sigmoid", 0.1),
        ("robust", 0.1),
        ("hinge", 0.0),
        ("ipo", 0.0),
        ("apo_zero", 0.0),
        ("apo_down", 0.0),
        ("simpo", 0.1),
        ("cpo", 0.1),
        ("orpo", 0.0),
    ],
)
def test_trl(kind, smoothing):
    policy, reference = leaf(-5 * torch.rand(2, 9)), -5 * torch.rand(2, 9)
    trainer = SimpleNamespace(
        beta=0.4, label_smoothing=smoothing, accelerator=SimpleNamespace(device="cpu"), reference_free=False,
        f_divergence_type="reverse_kl", loss_type="simpo" if kind == "simpo" else "sigmoid", simpo_gamma=0.5, alpha=0.0,
    )  # fmt: skip
    if kind == "orpo":
        theirs, reference = -ORPOTrainer.odds_ratio_loss(trainer, *policy)[0], ()
    elif kind in ("simpo", "cpo"):
        theirs, reference = CPOTrainer.cpo_loss(trainer, *policy)[0], ()
    else:
        theirs = DPOTrainer.dpo_loss(trainer, *policy, *reference, loss_type=kind)[0]
    ours = preference_losses(
        *policy, *reference, kind=kind, beta=0.4, label_smoothing=smoothing, gamma=0.5 * (kind == "simpo")
    )
    assert_same_function(ours, theirs, [policy])


@pytest.mark.parametrize(("examples", "negatives"), [(9, 0), (1, 3)])
def test_sentence_transformers(examples, negatives):
    """It also ranks against the other examples' hard negatives, so the two coincide where there are none."""
    rows = leaf(torch.randn(examples, 2 + negatives, 32))
    theirs = MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(list(rows.unbind(1)), None)
    unit = normalize(rows, dim=-1)
    assert_same_function(in_batch_losses(unit[:, 0], unit[:, 1], unit[:, 2:]).mean(), theirs, [rows])


def test_mixtral():
    block = MixtralSparseMoeBlock(MixtralConfig(hidden_size=8, intermediate_size=12, num_local_experts=4))
    layer, hidden = MoeLayer(8, 4, TopKRouter(2, normalize=True), Experts(4, 8, 12)), leaf(torch.randn(2, 15, 8))
    first, second = [w.weight for e in block.experts for w in (e.w1, e.w3)], [e.w2.weight for e in block.experts]
    layer.gate.weight.data = block.gate.weight.data
    layer.experts.fc1.data, layer.experts.fc2.data = torch.cat(first).view(4, 24, 8).data, torch.stack(second).data
    theirs = [hidden, block.gate.weight, *first, *second]
    assert_same_function(layer(hidden).output, block(hidden)[0], [hidden, *layer.parameters()], theirs)


def assert_same_experts(layer, block):
    first = [each.weight for expert in block.experts for each in (expert.gate_proj, expert.up_proj)]
    second = [expert.down_proj.weight for expert in block.experts]
    layer.gate.weight.data = block.gate.weight.data.normal_()
    layer.experts.fc1.data, layer.experts.fc2.data = torch.cat(first).view(16, 24, 8).data, torch.stack(second).data
    hidden, shared = leaf(torch.randn(2, 60, 8)), list(layer.parameters())[3:]
    theirs = block(hidden)
    inputs = [hidden, *layer.parameters()], [hidden, block.gate.weight, *first, *second, *shared]
    assert_same_function(layer(hidden).output, theirs[0] if isinstance(theirs, tuple) else theirs, *inputs)


def test_deepseek_v3():
    """transformers scores a group by its two best, which is the paper's k // group_topk in the published model."""
    sizes = {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
    block = DeepseekV3MoE(DeepseekV3Config(hidden_size=8, moe_intermediate_size=12, **sizes))
    router = TopKRouter(4, score_function="sigmoid", normalize=True, scale=2.5, num_groups=4, group_topk=2)
    layer = MoeLayer(8, 16, router, Experts(16, 8, 12), shared_experts=block.shared_experts, expert_bias=ExpertBias(16))
    layer.balancer.expert_bias = block.gate.e_score_correction_bias.uniform_(0, 0.2)
    assert_same_experts(layer, block)


@pytest.mark.parametrize("normalize", [True, False])
def test_qwen3_moe(normalize):
    sizes = {"num_experts": 16, "num_experts_per_tok": 8, "norm_topk_prob": normalize}
    block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(hidden_size=8, moe_intermediate_size=12, **sizes))
    assert_same_experts(MoeLayer(8, 16, TopKRouter(8, normalize=normalize), Experts(16, 8, 12)), block)


@pytest.mark.parametrize(("beta", "kind"), [(0, "forward_kl"), (1, "reverse_kl"), (0.3, "jsd")])
def test_ligers_jsd(beta, kind):
    student, teacher = [leaf(torch.randn(n, 5)) for n in (9, 37)], [torch.randn(n, 6) for n in (9, 37)]
    liger = LigerFusedLinearJSDLoss(0.0, 1.0, beta, temperature=2.0, compiled=False)
    theirs = liger(*student, *teacher, torch.zeros(9, dtype=torch.int64))
    ours = linear_divergence(*student, *teacher, kind=kind, beta=beta if kind == "jsd" else 0.5, temperature=2.0)
    assert_same_function(ours, theirs, student)


@pytest.mark.parametrize(("loss_type", "average"), [("grpo", "sequence"), ("dapo", "token")])
def test_ligers_grpo(loss_type, average):
    inputs, labels = [leaf(torch.randn(6, 7, 5) / 2), leaf(torch.randn(11, 5))], torch.randint(11, (6, 7))
    mask, advantages, (ref, old) = torch.arange(7) <= torch.arange(6)[:, None], torch.randn(6), -3 * torch.rand(2, 6, 7)
    liger = LigerFusedLinearGRPOLoss(0.1, compiled=False, loss_type=loss_type, temperature=0.7)
    theirs, _ = liger(*inputs, labels, mask.float(), advantages, None, ref, old)
    loss = PolicyLoss(average=average, kl_weight=0.1, temperature=0.7)
    batch = {"labels": labels, "loss_mask": mask, "advantages": advantages, "ref_log_probs": ref, "old_log_probs": old}
    ours = loss.terms(batch, Head.from_hidden(*inputs))["policy_loss"] / loss.counts(batch)["policy_loss"]
    assert_same_function(ours, theirs, inputs)
