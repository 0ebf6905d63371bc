"""A policy loss of which most rows have no gradient, or whose sampler left few columns. Installed peers join."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import nemo_distloss as dl
from nemo_distloss.cli.bench.head import Inputs
from nemo_distloss.cli.bench.measure import Case, with_gradients
from nemo_distloss.cli.bench.softmax import OURS, Loss, installed
from nemo_distloss.vocab.head.plan import Schedule

_LENGTH = 32  # of a sequence
_TRAINED = 0.35
_SUPPORT = 32


def _policy_losses(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """On-policy, so that no ratio is clipped and the advantages alone decide which rows have a gradient."""
    return -advantages * (log_probs - log_probs.detach()).exp()


class _Rollouts:
    """Each method is a ``Loss``: the mean of the policy losses over the tokens."""

    def __init__(self, labels: Tensor, trained: float) -> None:
        sequences = len(labels) // _LENGTH
        is_trained = torch.randperm(sequences, device=labels.device) < round(trained * sequences)
        self.labels = labels
        self.by_sequence = (1 + torch.randn(sequences, device=labels.device)) * is_trained
        self.advantages = self.by_sequence.repeat_interleave(_LENGTH)

    def mean(self, log_probs: Tensor) -> Tensor:
        return _policy_losses(log_probs, self.advantages).mean()

    def summed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        head = dl.Head.from_hidden(hidden, weight)
        found = head.sum_over_tokens(
            lambda tokens, a: _policy_losses(tokens.log_probs, a), self.labels, self.advantages
        )
        return found.loss / len(self.labels)

    def by_token(
        self, hidden: Tensor, weight: Tensor, schedule: Schedule = "auto", support: Tensor | None = None
    ) -> Tensor:
        return self.mean(
            dl.linear_token_log_probs(hidden, weight, self.labels, schedule=schedule, support=support).log_probs
        )

    def plain(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return self.mean((hidden @ weight.T).float().log_softmax(-1).gather(1, self.labels[:, None])[:, 0])

    def liger(self, hidden: Tensor, weight: Tensor) -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        labels = self.labels.view(-1, _LENGTH)
        loss = LigerFusedLinearGRPOLoss(0.0, loss_type="dapo", use_ref_model=False, chunk_size=512 // _LENGTH)
        return loss(hidden.unflatten(0, labels.shape), weight, labels, torch.ones_like(labels), self.by_sequence)[0]

    def verl(self, hidden: Tensor, weight: Tensor) -> Tensor:
        from verl.utils.experimental.torch_functional import FusedLinearForPPO

        return self.mean(FusedLinearForPPO()(hidden, weight, self.labels)[0])

    def peers(self) -> dict[str, Loss]:
        peers = {"Liger-Kernel, chunked": ("liger_kernel", self.liger), "verl's torch head": ("verl", self.verl)}
        return {name: loss for name, (package, loss) in peers.items() if installed(package)}


def zero_advantages(device: torch.device, shrink: int) -> Case:
    inputs = Inputs(device, shrink)
    rollouts = _Rollouts(inputs.labels, _TRAINED)
    losses: dict[str, Loss] = {
        f"{OURS}, sum_over_tokens": rollouts.summed,
        f"{OURS}, log-probs, recompute": partial(rollouts.by_token, schedule="recompute"),
        "torch.compile": torch.compile(rollouts.plain),
    }
    return inputs.case(f"a policy loss, {_TRAINED:.0%} of rows with a gradient", losses | rollouts.peers(), gemms=(3,))


def support(device: torch.device, shrink: int) -> Case:
    inputs = Inputs(device, shrink)
    rollouts = _Rollouts(inputs.labels, trained=1)
    size = len(inputs.weight)
    steps = torch.randint(1, size // _SUPPORT, (len(inputs.labels), _SUPPORT - 1), device=device)
    ids = (inputs.labels[:, None] + F.pad(steps.cumsum(1), (1, 0))) % size  # the label first, and no id twice

    def gathered(hidden: Tensor, weight: Tensor) -> Tensor:
        return rollouts.mean((weight[ids] * hidden[:, None]).float().sum(-1).log_softmax(-1)[:, 0])

    def from_all_columns(hidden: Tensor, weight: Tensor) -> Tensor:
        return rollouts.mean(dl.linear_log_probs_at(hidden, weight, ids).log_softmax(-1)[:, 0])

    losses: dict[str, Loss] = {
        OURS: partial(rollouts.by_token, support=ids),
        "a gather in plain torch": gathered,
        "that under torch.compile": torch.compile(gathered),
        "linear_log_probs_at": from_all_columns,
    }
    case = inputs.case(f"a policy loss over a support of {_SUPPORT}", losses, gemms=(3,))
    for name, loss in rollouts.peers().items():  # they take no support
        case.floors[f"{name}, on all columns"] = with_gradients(loss, inputs.hidden, inputs.weight)
    weight = inputs.weight.detach()
    grad = weight.clone()
    case.floors["move its rows and the gradient once"] = lambda: (
        F.embedding_bag(ids, weight, mode="sum"),
        grad.fill_(1),
    )
    return case
