"""The forward KL from a teacher of which only the most likely tokens were stored."""

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss.vocab.ops.at_ids import check_ids, first_occurrences

_MOST_PROBABILITY = 1.05  # log-probs that were stored in bf16 can add up to a little over 1


def coarse_teacher(ids: Tensor, log_probs: Tensor, vocab_size: int) -> Tensor:
    """The teacher's ``[..., K + 1]`` probabilities: of each id, and of all the others. They add up to 1."""
    is_id = ids >= 0
    check_ids("teacher_ids", ids, vocab_size)
    is_new = first_occurrences(ids)[1] | ~is_id
    check_values(is_new, "teacher_ids must not repeat an id for one token", lambda: ids[~is_new][0].item())
    probs = torch.where(is_id, log_probs.double().exp(), 0)
    total = probs.sum(-1, keepdim=True)
    rule = "teacher_log_probs must be log-probabilities, so their exponentials add up to at most 1"
    check_values(~(total > _MOST_PROBABILITY), rule, lambda: total.max().item())
    rest = (1 - total).clamp(min=0).masked_fill(is_id.sum(-1, keepdim=True) == vocab_size, 0)
    return torch.cat([probs, rest], dim=-1) / (total + rest)


def coarse_kl(student_log_probs: Tensor, teacher_probs: Tensor) -> Tensor:
    """A column of probability 0 adds nothing. The teacher's fp64 keeps the two sums from cancelling."""
    has_weight = teacher_probs != 0
    log_ratios = torch.where(has_weight, teacher_probs.log() - student_log_probs, 0)
    return (teacher_probs * log_ratios).sum(-1)
