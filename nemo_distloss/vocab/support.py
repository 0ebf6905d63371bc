"""A softmax over a support: the ids that a sampler could have drawn for a token, and the token's label.

Each rank takes its logits at those ids, as ``[..., 1 + K]`` with the label's first. The softmax op's kernels then
treat them as a narrow shard, so TP costs the same one all-gather.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss.kernels.interface import Summary
from nemo_distloss.vocab.geometry import Shard
from nemo_distloss.vocab.ops.at_ids import check_ids
from nemo_distloss.vocab.softmax import Softmax, map_summary, summarize_logits


def support_columns(support: Tensor, labels: Tensor, shard: Shard) -> Tensor:
    """This rank's columns for each token's label and then its support, with each id once, and -1 for all others."""
    is_masked = labels[..., None] < 0
    support = support.masked_fill(is_masked, -1)
    check_ids("the ids of a support", support, shard.size)
    is_usable = (support >= 0).any(-1) | is_masked[..., 0]
    rule = "the support of an unmasked token must have an id"
    check_values(is_usable, rule, lambda: f"none at {tuple((~is_usable).nonzero()[0].tolist())}")
    support = support.sort(descending=True).values
    is_repeat = (support.diff(prepend=support.new_full(is_masked.shape, -1)) == 0) | (support == labels[..., None])
    columns = torch.cat([labels[..., None], support.masked_fill(is_repeat, -1)], dim=-1) - shard.start
    return columns.masked_fill((columns < 0) | (columns >= shard.valid), -1)


def summarize_support(logits: Tensor, columns: Tensor, labels: Tensor, softmax: Softmax) -> Summary:
    """The differentiable summary in the labels' shape, from the logits at ``support_columns``."""
    if softmax.softcap:  # the kernels' cap would make -inf finite
        logits = (logits / softmax.softcap).tanh() * softmax.softcap
    logits = logits.masked_fill(columns < 0, -torch.inf)
    width = columns.shape[-1]
    places = torch.where(columns[..., 0] >= 0, 0, width).masked_fill(labels < 0, -1)  # past the end: on another rank
    rows = summarize_logits(logits, labels.flatten(), replace(softmax, softcap=None), places=places.flatten())
    return map_summary(lambda field: field.view(labels.shape), rows)
