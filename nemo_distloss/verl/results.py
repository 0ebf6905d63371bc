"""What verl asks of the logits for each token, from a ``Head``."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss.verl.top_k import TopKTeacher
from nemo_distloss.vocab.geometry import IGNORE_INDEX
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits


class Wanted(NamedTuple):
    log_probs: bool
    entropy: bool
    sum_pi_squared: bool
    teacher: TopKTeacher | None


def _at_temperature(head: Head, labels: Tensor, temperature: float, wanted: Wanted) -> dict[str, Tensor]:
    results = {} if wanted.teacher is None else wanted.teacher.compare(head, labels, temperature)
    if wanted.entropy or not results:
        tokens = head.token_log_probs(labels, temperature=temperature, entropy=wanted.entropy)
        results["log_probs"] = tokens.log_probs
        if tokens.entropy is not None:
            results["entropy"] = tokens.entropy
    if wanted.sum_pi_squared:  # at half the temperature, a label's probability is p ** 2 / sum(p ** 2)
        sharper = head.token_log_probs(labels, temperature=temperature / 2)
        results["sum_pi_squared"] = (2 * results["log_probs"] - sharper.log_probs).exp() * sharper.mask
    if not wanted.log_probs:
        del results["log_probs"]
    return results


def per_token_results(
    head: Head, labels: Tensor, mask: Tensor, temperatures: Tensor, wanted: Wanted
) -> dict[str, Tensor]:
    """By verl's names, and 0 outside ``mask``. Each row is multiplied once, with the others of its temperature.

    Dividing the hidden states by their temperatures would take one use of the head, but would round them again.
    """
    distinct = temperatures[mask].unique().tolist() or [1.0]
    if len(distinct) > 1:  # each use might keep its logits, and together they would keep them all
        assert isinstance(head.source, FusedLogits)
        head = Head(head.source.with_schedule("recompute"))
    parts = []
    for temperature in distinct:
        its_labels = torch.where(mask & (temperatures == temperature), labels, IGNORE_INDEX)
        parts.append(_at_temperature(head, its_labels, temperature, wanted))
    first, *others = parts
    return {name: sum((part[name] for part in others), values) for name, values in first.items()}
