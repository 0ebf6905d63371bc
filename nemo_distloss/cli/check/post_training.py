"""The ops and losses of RL and distillation, beside their plain formulas. Torch alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import nemo_distloss as dl
from nemo_distloss.cli.check.layout import Row
from nemo_distloss.cli.check.ops import LIMITS, SIZE, WIDTH, Problems, leaves
from nemo_distloss.distributed.collectives import all_reduce, sum_over
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses import DistillationLoss, Loss, PolicyLoss
from nemo_distloss.losses.batch import MicroBatch
from nemo_distloss.vocab.geometry import IGNORE_INDEX

_TEMPERATURE = 1.3
_BETAS = {"forward_kl": 0.5, "reverse_kl": 0.5, "jsd": 0.3}


def _log_softmax(logits: Tensor) -> Tensor:
    return (logits[..., :SIZE] / _TEMPERATURE).log_softmax(-1)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _divergences(logits: Tensor, teacher_logits: Tensor, kind: str) -> Tensor:
    log_q = _log_softmax(logits)
    log_p = _log_softmax(teacher_logits)
    if kind != "jsd":
        return _kl(log_p, log_q) if kind == "forward_kl" else _kl(log_q, log_p)
    beta = _BETAS[kind]
    log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
    return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)


def _from_logits(problems: Problems, dtype: torch.dtype) -> Iterator[Row]:
    columns = problems.columns
    mask = problems.labels[0] != IGNORE_INDEX
    logits, teacher = 2 * problems.draw(2, len(mask), problems.padded)
    whole = leaves([logits], torch.float64)
    ours = leaves([logits[:, columns]], dtype)
    sides: tuple[Any, Any, Any] = ours, whole, lambda grad: [grad[:, columns]]
    options: Any = {"vocab": problems.vocab, "temperature": _TEMPERATURE}
    for kind, beta in _BETAS.items():
        found = dl.divergence(ours[0], teacher[:, columns].to(dtype), kind=kind, beta=beta, mask=mask, **options)
        yield problems.compare(f"divergence, {kind}", found, _divergences(whole[0], teacher, kind)[mask].mean(), *sides)
    ids = teacher[:, :SIZE].topk(4).indices
    plain = _log_softmax(whole[0]).gather(1, ids)
    yield problems.compare("log_probs_at", dl.log_probs_at(ours[0], ids, **options), plain, *sides)


def _this_ranks_factors(problems: Problems, hidden: Tensor, weight: Tensor) -> list[Tensor]:
    return [hidden.chunk(problems.layout.tp)[problems.tp.rank()], weight[problems.columns]]


def _from_hidden_states(problems: Problems, dtype: torch.dtype) -> Iterator[Row]:
    mask = problems.labels[0] != IGNORE_INDEX
    hidden, teacher_hidden = problems.draw(2, len(mask), WIDTH)
    weight, teacher_weight = problems.draw(2, problems.padded, WIDTH) / 4
    cut = partial(_this_ranks_factors, problems)

    whole = leaves([hidden, weight], torch.float64)
    ours = leaves(cut(hidden, weight), dtype)
    teacher = [part.to(dtype) for part in cut(teacher_hidden, teacher_weight)]
    logits = F.linear(*whole)
    teacher_logits = teacher_hidden @ teacher_weight.T
    options: Any = {"vocab": problems.vocab, "temperature": _TEMPERATURE, "sequence_parallel": True}
    for schedule, (kind, beta) in zip(("chunk", "keep", "recompute"), _BETAS.items(), strict=True):
        options |= {"schedule": schedule, "chunk_size": None if schedule == "keep" else 5}
        found = dl.linear_divergence(*ours, *teacher, kind=kind, beta=beta, mask=mask, **options)
        plain = _divergences(logits, teacher_logits, kind)[mask].mean()
        yield problems.compare(f"linear_divergence, {schedule}", found, plain, ours, whole, cut)
    ids = teacher_logits[:, :SIZE].topk(4).indices
    found = dl.linear_log_probs_at(ours[0], ours[1], ids, **options)
    yield problems.compare("linear_log_probs_at", found, _log_softmax(logits).gather(1, ids), ours, whole, cut)


def _with_less_work(problems: Problems, dtype: torch.dtype) -> Iterator[Row]:
    """Rows without a gradient, and columns outside a support."""
    labels = problems.labels[0]
    advantages = (problems.draw(len(labels)) + 2) * (torch.arange(len(labels), device=labels.device) % 3 != 1)
    support = (problems.draw(len(labels), 6).abs() * 1e4).long() % SIZE
    support[:, 1] = support[:, 0]
    support[::2, 2:] = -1
    cut = partial(_this_ranks_factors, problems)

    def plain(logits: Tensor) -> Tensor:
        return _log_softmax(logits).gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels != IGNORE_INDEX)

    whole = leaves([problems.draw(len(labels), WIDTH), problems.draw(problems.padded, WIDTH) / 4], torch.float64)
    ours = leaves(cut(*whole), dtype)
    logits = F.linear(*whole)
    schedules: Any = {"chunk": 5, "keep": None, "recompute": 5}
    for schedule, rows in schedules.items():
        head = dl.Head.from_hidden(
            *ours, vocab=problems.vocab, sequence_parallel=True, schedule=schedule, chunk_size=rows
        )
        found = head.sum_over_tokens(
            lambda tokens, a: tokens.log_probs * a, labels, advantages, temperature=_TEMPERATURE
        )
        expected = (plain(logits) * advantages).sum()
        yield problems.compare(f"rows without a gradient, {schedule}", found.loss, expected, ours, whole, cut)
    ids = torch.cat([labels[:, None], support], dim=1)
    is_kept = (torch.arange(problems.padded, device=ids.device) == ids[..., None]).any(1)
    expected = plain(logits.masked_fill(~is_kept, -1e4))
    log_probs = head.token_log_probs(labels, temperature=_TEMPERATURE, support=support).log_probs
    yield problems.compare("linear_token_log_probs, support", log_probs, expected, ours, whole, cut)
    own = leaves([logits[:, problems.columns]], dtype)
    log_probs = dl.token_log_probs(
        own[0], labels, vocab=problems.vocab, temperature=_TEMPERATURE, support=support
    ).log_probs
    sides: tuple[Any, Any, Any] = own, [logits], lambda grad: [grad[:, problems.columns]]
    yield problems.compare("token_log_probs, support", log_probs, expected, *sides)


class _PackedBatch:
    """Three sequences in one row, of which this rank has its positions and its columns."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.mask = problems.labels[0] != IGNORE_INDEX
        self.whole = leaves([problems.draw(len(self.mask), problems.padded)], torch.float64)
        self.sequences = [tokens[self.mask[tokens]] for tokens in problems.sequences]

    def _cut(self, logits: Tensor) -> list[Tensor]:
        return [logits[None, self.problems.positions, self.problems.columns]]

    def compare(self, name: str, loss: Loss, fields: dict[str, Tensor], token_losses: Tensor) -> Row:
        """``loss`` takes the mean over sequences. ``fields`` and ``token_losses`` have a row for each token."""
        problems = self.problems
        fields = fields | {"labels": problems.labels[0], "loss_mask": self.mask}
        sliced = {key: values[None, problems.positions] for key, values in fields.items()}
        batch = MicroBatch(sliced | {"cu_seqlens": problems.cu_seqlens}, Groups.find(problems))
        ours = leaves(self._cut(*self.whole), torch.float32)
        terms = loss.terms(batch, dl.Head.from_logits(ours[0], vocab=problems.vocab))
        (term,) = filter(loss.weight, terms)
        count = all_reduce(torch.as_tensor(loss.counts(batch)[term]), problems.cp)
        found = sum_over(terms[term], problems.cp) / count
        plain = torch.stack([token_losses[tokens].mean() for tokens in self.sequences if len(tokens)]).mean()
        return problems.compare(f"{name}, packed", found, plain, ours, self.whole, self._cut)


def _policy_losses(problems: Problems) -> Iterator[Row]:
    batch = _PackedBatch(problems)
    log_p = _log_softmax(batch.whole[0])
    log_probs = log_p.gather(1, problems.labels.clamp(min=0).T)[:, 0]
    advantages = problems.draw(len(log_probs)) - 1  # a loss near 0 would inflate the relative error
    old, ref = log_probs.detach() + problems.draw(2, len(log_probs)) / 4
    regularizer = 0.1 * ((ref - log_probs).exp() - (ref - log_probs) - 1) + 0.01 * (log_p.exp() * log_p).sum(-1)
    means = torch.zeros_like(old)
    for tokens in batch.sequences:
        means[tokens] = (log_probs.detach() - old)[tokens].mean()
    fields = {"advantages": advantages, "old_log_probs": old, "ref_log_probs": ref}
    for kind, log_ratios in {"ppo": log_probs - old, "gspo": means + log_probs - log_probs.detach()}.items():
        ratios = log_ratios.exp()
        plain = torch.maximum(-advantages * ratios, -advantages * ratios.clamp(0.8, 1.2)) + regularizer
        loss = PolicyLoss(kind, average="sequence", kl_weight=0.1, entropy_weight=0.01, temperature=_TEMPERATURE)
        yield batch.compare(f"PolicyLoss, {kind}", loss, fields, plain)

    weights = torch.zeros_like(old)
    for tokens in batch.sequences:
        weights[tokens] = (old - ref)[tokens].sum().exp().clamp(max=2)
    advantages = advantages + 0.5 * (ref - log_probs.detach())
    moves = log_probs.detach().exp() - old.exp()
    is_inside = torch.where(advantages > 0, moves <= 2e-5, moves >= -2e-5)
    plain = -advantages * weights * (log_probs.detach() - old).exp() * is_inside * log_probs
    options: Any = {"rollout_correction": "truncate", "rollout_level": "sequence", "distillation_weight": 0.5}
    loss = PolicyLoss("dppo", clip_low=2e-5, clip_high=2e-5, average="sequence", temperature=_TEMPERATURE, **options)
    fields |= {"rollout_log_probs": ref, "teacher_log_probs": ref}
    yield batch.compare("PolicyLoss, dppo, weights, a teacher", loss, fields, plain)


def _top_k_distillation(problems: Problems) -> Iterator[Row]:
    def with_the_rest(log_probs: Tensor) -> Tensor:
        return torch.cat([log_probs, (1 - log_probs.exp().sum(1, keepdim=True)).log()], dim=1)

    batch = _PackedBatch(problems)
    log_probs, ids = _log_softmax(4 * problems.draw(len(batch.mask), SIZE)).topk(4)
    plain = _kl(with_the_rest(log_probs), with_the_rest(_log_softmax(batch.whole[0]).gather(1, ids)))
    loss = DistillationLoss(temperature=_TEMPERATURE, average="sequence")
    yield batch.compare("DistillationLoss, top-k", loss, {"teacher_ids": ids, "teacher_log_probs": log_probs}, plain)


def check_post_training(problems: Problems) -> Iterator[Row]:
    for dtype in LIMITS:
        yield from _from_logits(problems, dtype)
        yield from _from_hidden_states(problems, dtype)
        yield from _with_less_work(problems, dtype)
    yield from _policy_losses(problems)
    yield from _top_k_distillation(problems)
