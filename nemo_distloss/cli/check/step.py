"""``forward_backward`` and ``model_log_probs`` with ``max_tokens``, beside one rank that skips nothing.

That rank makes all the logits, and takes the plain formula of them in fp64.
"""

from collections.abc import Iterator

from nemo_distloss.cli.check.model import LIMIT, SmallGpt, alone_before, gradient_of, side_by_side  # isort: skip

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_distloss.cli.check.layout import Layout, Row, error
from nemo_distloss.losses import PolicyLoss
from nemo_distloss.megatron import forward_backward, model_log_probs
from nemo_distloss.megatron.weights import Piece


def _rollouts(gpt: SmallGpt, has_support: bool) -> dict[str, Tensor]:
    """Their lengths differ, and the first DP rank's have no advantage."""
    generator = torch.Generator().manual_seed(0)
    rows = 4 * (gpt.layout.dp + 1)
    ids = torch.randint(gpt.vocabulary, (rows, gpt.length, 6), generator=generator)
    ends = torch.randint(3, gpt.length + 1, (rows, 1), generator=generator)
    positions = torch.arange(gpt.length).expand(rows, -1)
    batch = {
        "tokens": ids[..., 0],
        "labels": ids[..., 1],
        "position_ids": positions,
        "loss_mask": (positions >= ends // 3) & (positions < ends),
        "advantages": (1 + torch.randn(rows, generator=generator)) * (torch.arange(rows) >= 0.6 * rows),
    }
    return batch | {"support_ids": ids[..., 2:]} if has_support else batch


def _plain(gpt: SmallGpt, rollouts: dict[str, Tensor]) -> tuple[Tensor, Tensor, list[Piece]]:
    """The log-probs, the loss and the gradient of an on-policy step."""
    model = gpt.build(Layout())
    batch = {key: values.cuda() for key, values in rollouts.items()}
    logits = model(batch["tokens"], batch["position_ids"], None).double()
    labels = batch["labels"][..., None]
    if "support_ids" in batch:
        ids = torch.cat([labels, batch["support_ids"]], dim=-1)
        logits = logits + torch.full_like(logits, -torch.inf).scatter(-1, ids, 0)
    log_probs = logits.log_softmax(-1).gather(-1, labels)[..., 0] * batch["loss_mask"]
    losses = -batch["advantages"][:, None] * (log_probs - log_probs.detach()).exp()
    loss = losses[batch["loss_mask"]].mean()
    loss.backward()
    return log_probs.detach().cpu(), loss.detach(), gradient_of(model)


def check_step(layout: Layout, per_token: bool) -> Iterator[Row]:
    gpt = SmallGpt(layout, per_token)
    cases = {"": _rollouts(gpt, has_support=False), ", over a support": _rollouts(gpt, has_support=True)}
    with alone_before(layout):
        references = {name: _plain(gpt, rollouts) for name, rollouts in cases.items()}
    max_tokens = 2 * gpt.length * layout.tp
    for name, (log_probs, loss, grads) in references.items():
        ours = torch.arange(len(log_probs)).tensor_split(layout.dp)[parallel_state.get_data_parallel_rank()]
        batches = [{key: values[rows] for key, values in cases[name].items()} for rows in ours.split(2)]
        model = gpt.build(layout, sequence_parallel=layout.tp > 1)
        found = torch.cat(model_log_probs(model, batches, max_tokens=max_tokens))
        yield Row(f"model_log_probs{name}", error([found], [log_probs[ours]]), 0, LIMIT)
        value = torch.tensor(forward_backward(model, batches, PolicyLoss(), max_tokens=max_tokens)["loss"])
        gradient = error(*side_by_side(gradient_of(model), grads))
        yield Row(f"forward_backward{name}", error([value], [loss]), gradient, LIMIT)
