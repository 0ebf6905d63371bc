"""verl's distillation from a teacher's top k tokens, ``forward_kl_topk``, without the student's logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.distillation import distillation_ppo_loss

from nemo_distloss.verl.batch import Layout
from nemo_distloss.vocab.geometry import IGNORE_INDEX
from nemo_distloss.vocab.head import Head


@dataclass(frozen=True)
class TopKTeacher:
    ids: Tensor  # [rows, positions, k]
    log_probs: Tensor
    least_log_prob: float  # both models' are clamped to it

    def compare(self, student: Head, labels: Tensor, temperature: float) -> dict[str, Tensor]:
        """verl's loss and its four metrics, and the labels' ``log_probs``, from one use of the head."""
        ids = torch.cat([self.ids.long(), labels[..., None]], dim=-1).masked_fill(labels[..., None] == IGNORE_INDEX, -1)
        found, top_ids = student.log_probs_and_top_ids(ids, self.ids.shape[-1], temperature=temperature)
        is_id = ids[..., :-1] >= 0
        ours = found[..., :-1].clamp(min=self.least_log_prob)
        theirs = self.log_probs.float().clamp(min=self.least_log_prob).masked_fill(~is_id, -torch.inf)
        divergences = theirs.exp() * torch.where(theirs > -torch.inf, theirs - ours, 0)
        is_shared = is_id & (ids[..., :-1, None] == top_ids[..., None, :]).any(-1)
        shared = is_shared.sum(-1)
        return {
            "log_probs": found[..., -1],
            "distillation_losses": divergences.sum(-1),
            "student_mass": (ours.detach().exp() * is_id).sum(-1),
            "teacher_mass": theirs.exp().sum(-1),
            "overlap_count": shared,
            "overlap_token_advantage": -(divergences.detach() * is_shared).sum(-1) / shared.clamp(min=1),
        }


def teacher_of(batch: TensorDict, layout: Layout, loss_function: Callable[..., Any]) -> TopKTeacher:
    """verl would call its loss function with the logits. That is a ``partial``, which has the settings."""
    if not (isinstance(loss_function, partial) and loss_function.func is distillation_ppo_loss):
        raise ValueError(
            "nemo_distloss.verl makes no logits, so distillation_use_topk needs verl's own distillation_ppo_loss, "
            f"got {loss_function!r}"
        )
    config = loss_function.keywords.get("distillation_config") or loss_function.args[1]
    clamp = config.distillation_loss.log_prob_min_clamp
    ids, log_probs = (layout.arranged(batch[key]) for key in ("teacher_ids", "teacher_logprobs"))
    return TopKTeacher(ids, log_probs, -torch.inf if clamp is None else clamp)
