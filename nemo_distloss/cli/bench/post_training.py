"""The policy loss and the divergences through the fused head. Liger-Kernel joins if it is installed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import nemo_distloss as dl
from nemo_distloss.cli.bench.head import Inputs
from nemo_distloss.cli.bench.measure import Case
from nemo_distloss.cli.bench.softmax import OURS, Loss, installed
from nemo_distloss.losses import PolicyLoss

_SEQUENCES = 8
_KL_WEIGHT = 0.04

Rollouts = dict[str, Tensor]


def _rollouts(inputs: Inputs) -> Rollouts:
    """Every token counts, so that ours multiplies as many rows as the peers do."""
    labels = inputs.labels.view(_SEQUENCES, -1)
    with torch.no_grad():
        log_probs = dl.linear_token_log_probs(inputs.hidden, inputs.weight, inputs.labels).log_probs.view_as(labels)
    # Half of the ratios are outside the clip, and none lies so near the border that rounding would decide.
    shifts = 0.4 * (torch.arange(labels.shape[1], device=labels.device) % 2)
    return {
        "labels": labels,
        "loss_mask": torch.ones_like(log_probs),
        "advantages": torch.randn(_SEQUENCES, device=labels.device),
        "old_log_probs": log_probs + shifts,
        "ref_log_probs": log_probs + 0.3 * torch.randn_like(log_probs),
    }


def _our_grpo(hidden: Tensor, weight: Tensor, batch: Rollouts) -> Tensor:
    loss = PolicyLoss(kl_weight=_KL_WEIGHT)
    head = dl.Head.from_hidden(hidden.unflatten(0, (_SEQUENCES, -1)), weight)
    return loss.terms(batch, head)["policy_loss"] / loss.counts(batch)["policy_loss"]


def _plain_grpo(hidden: Tensor, weight: Tensor, batch: Rollouts) -> Tensor:
    labels = batch["labels"]
    log_probs = (hidden @ weight.T).float().log_softmax(-1).gather(1, labels.view(-1, 1)).view_as(labels)
    ratios = (log_probs - batch["old_log_probs"]).exp()
    advantages = batch["advantages"][:, None]
    gaps = batch["ref_log_probs"] - log_probs
    policy = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    return (policy + _KL_WEIGHT * (gaps.exp() - gaps - 1)).mean()


def _ligers_grpo(batch: Rollouts) -> Loss:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(_KL_WEIGHT, loss_type="dapo")
    fields = [batch[key] for key in ("labels", "loss_mask", "advantages")]
    given = {"ref_per_token_logps": batch["ref_log_probs"], "old_per_token_logps": batch["old_log_probs"]}
    return lambda hidden, weight: loss(hidden.unflatten(0, (_SEQUENCES, -1)), weight, *fields, **given)[0]


def _with_plain(ours: Loss, plain: Loss) -> dict[str, Loss]:
    return {OURS: ours, "plain torch": plain, "torch.compile": torch.compile(plain)}


def policy_loss(device: torch.device, shrink: int) -> Case:
    inputs = Inputs(device, shrink)
    batch = _rollouts(inputs)
    losses = _with_plain(partial(_our_grpo, batch=batch), partial(_plain_grpo, batch=batch))
    if installed("liger_kernel"):
        losses["Liger-Kernel, chunked"] = _ligers_grpo(batch)
    return inputs.case("PolicyLoss: a clipped ratio and a KL", losses, gemms=(3,))


def _teacher(inputs: Inputs) -> dict[str, Any]:
    """As large as the student."""
    weight = torch.randn_like(inputs.weight).div_(inputs.weight.shape[1] ** 0.5)
    return {"teacher_hidden": torch.randn_like(inputs.hidden), "teacher_weight": weight}


def _plain_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, kind: str
) -> Tensor:
    log_q = (hidden @ weight.T).float().log_softmax(-1)
    log_p = (teacher_hidden @ teacher_weight.T).float().log_softmax(-1)
    p = log_p.exp()
    if kind == "forward_kl":
        return (p * (log_p - log_q)).sum(-1).mean()
    q = log_q.exp()
    log_m = ((p + q) / 2).log()
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1).mean() / 2


def linear_divergence(device: torch.device, shrink: int, kind: str = "forward_kl") -> Case:
    inputs = Inputs(device, shrink)
    teacher = _teacher(inputs)
    ours = partial(dl.linear_divergence, **teacher, kind=kind)
    losses = _with_plain(ours, partial(_plain_divergence, **teacher, kind=kind))
    if installed("liger_kernel"):
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        # At beta=0 it is the forward KL.
        liger = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.5 * (kind == "jsd"))
        losses["Liger-Kernel, chunked"] = lambda hidden, weight: liger(hidden, weight, *teacher.values(), inputs.labels)
    return inputs.case(f"linear_divergence, {kind}", losses, gemms=(4,))


linear_divergence_jsd = partial(linear_divergence, kind="jsd")


def post_training_long(device: torch.device, shrink: int) -> Case:
    """Memory with ten times the tokens, from one run each."""
    inputs = Inputs(device, shrink, (40960, 512, 50304))
    losses: dict[str, Loss] = {
        "PolicyLoss": partial(_our_grpo, batch=_rollouts(inputs)),
        "linear_divergence": partial(dl.linear_divergence, **_teacher(inputs)),
    }
    case = inputs.case("ten times the tokens", losses)
    case.timed = False
    return case
