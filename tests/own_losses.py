"""Losses as users write them, for what the step driver offers, each with its dense formula."""

from typing import ClassVar

import torch

from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.losses import Field, Loss
from tests import dense


def label_log_probs(batch, output):
    return output.token_log_probs(batch["labels"]).log_probs


class Rewarded(Loss):
    """Each sequence has as many ``rewards`` as positions, which only the declaration tells from a value a token."""

    batch_fields: ClassVar = {"rewards": Field("sequence", padding=1), "ref_log_probs": Field("token")}
    maxima = ("most_likely", "largest_reward")
    minima = ("least_likely",)

    def counts(self, batch):
        tokens = dict.fromkeys(("policy", "most_likely", "least_likely"), batch["loss_mask"].sum())
        return tokens | {"largest_reward": len(batch["rewards"])}

    def terms(self, batch, output):
        log_probs, counts = label_log_probs(batch, output), batch["loss_mask"] > 0
        scale = batch["rewards"].mean(1, keepdim=True) + batch["ref_log_probs"]
        return {
            "policy": -(log_probs * scale * counts).sum(),
            "most_likely": log_probs.masked_fill(~counts, -torch.inf).max(),
            "least_likely": log_probs.masked_fill(~counts, torch.inf).min(),
            "largest_reward": batch["rewards"].max(),
        }


def with_rewards(batch):
    draw = torch.Generator().manual_seed(3)
    rewards, reference = torch.rand(2, *batch["labels"].shape, generator=draw)
    return batch | {"rewards": rewards / 2 + 0.1, "ref_log_probs": -reference / 9}


def dense_rewarded(logits, batch):
    """The loss, and the log-probs that count."""
    log_probs, counts = dense.log_probs_and_entropy(logits, batch["labels"])[0], batch["loss_mask"] > 0
    scale = batch["rewards"].mean(1, keepdim=True) + batch["ref_log_probs"]
    return -(log_probs * scale)[counts].mean(), log_probs[counts].detach()


class Spread(Loss):
    """The variance of the step's log-probs, which needs their mean first."""

    def counts(self, batch):
        return {"spread": batch["loss_mask"].sum()}

    def look_ahead(self, batch, output):
        assert not torch.is_grad_enabled()
        return label_log_probs(batch, output)[batch["loss_mask"] > 0]

    def add_to_batches(self, seen, groups):
        ours = torch.cat(seen)
        total, count = all_reduce(torch.stack([ours.sum(), torch.tensor(len(ours))]), groups.dp_cp)
        return [{"mean": total / count, "seen": part} for part in seen]

    def terms(self, batch, output):
        log_probs = label_log_probs(batch, output)[batch["loss_mask"] > 0]
        torch.testing.assert_close(log_probs, batch["seen"])
        return {"spread": (log_probs - batch["mean"]).square().sum()}


def dense_spread(logits, batch):
    return dense.log_probs_and_entropy(logits, batch["labels"])[0][batch["loss_mask"] > 0].var(correction=0)
