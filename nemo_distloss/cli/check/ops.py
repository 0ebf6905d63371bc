"""Each op and loss on this rank's part of a random problem, beside the plain formula on all of it. Torch alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

import nemo_distloss as dl
from nemo_distloss import losses, moe
from nemo_distloss.cli.check.layout import Layout, Row, error
from nemo_distloss.distributed.collectives import all_reduce, sum_over
from nemo_distloss.vocab.geometry import IGNORE_INDEX

SIZE, WIDTH = 5003, 32  # an odd vocabulary, longer than a kernel's block
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def _group(ranks: Tensor) -> Any:
    """This rank's group, of those in the rows of ``ranks``."""
    return dist.new_subgroups_by_enumeration(ranks.tolist())[0]


def leaves(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.detach().to(dtype, copy=True).requires_grad_() for tensor in tensors]


class Problems:
    """Every rank draws the same whole inputs, and cuts out its own part."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        ranks, self.layout, self.device = (
            torch.arange(layout.ranks).view(layout.dp, layout.cp, layout.tp),
            layout,
            device,
        )
        self.dp, self.cp, self.tp = (_group(ranks.movedim(dim, -1).flatten(0, 1)) for dim in range(3))
        self.ep = _group(ranks.flatten(0, 1).T.reshape(-1, layout.ep))
        self.expert_dp = _group(ranks.view(-1, layout.ep * layout.tp).T)
        self.generator = torch.Generator().manual_seed(0)
        pitch = -(-SIZE // (8 * layout.tp)) * 8
        self.vocab, self.padded = dl.Vocab(SIZE, self.tp), pitch * layout.tp
        self.columns = slice(self.tp.rank() * pitch, (self.tp.rank() + 1) * pitch)
        lengths = [2 * layout.cp * layout.tp * n for n in (1, 3, 2)]
        self.sequences = torch.arange(sum(lengths), device=device).split(lengths)
        self.cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0)
        pieces = [self.cp.rank(), -1 - self.cp.rank()]
        self.positions = torch.cat([s.view(2 * layout.cp, -1)[pieces].flatten() for s in self.sequences])
        self.labels = (self.draw(1, sum(lengths)).abs() * 1e4).long() % SIZE
        self.labels[self.draw(1, sum(lengths)) > 0.6] = -100

    def draw(self, *shape: int) -> Tensor:
        """Normal values in fp64 that bf16 holds exactly."""
        return torch.randn(shape, generator=self.generator).bfloat16().double().to(self.device)

    def compare(self, name: str, ours: Tensor, plain: Tensor, inputs: Any, whole: Any, cut: Any) -> Row:
        """``cut`` takes the gradients of the ``whole`` inputs to those of this rank's."""
        upstream = self.draw(*plain.shape)
        expected = torch.autograd.grad(plain, whole, upstream, retain_graph=True)
        actual = torch.autograd.grad(ours, inputs, upstream.to(ours.dtype))
        label = f"{name}, {'bf16' if inputs[0].dtype == torch.bfloat16 else 'fp32'}"
        gradient = max(error([a], [e]) for a, e in zip(actual, cut(*expected), strict=True))
        return Row(label, error([ours], [plain]), gradient, LIMITS[inputs[0].dtype])

    def _token_formulas(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        z, counts = 9 * (logits[..., :SIZE] / 9).tanh(), self.labels != IGNORE_INDEX
        loss = (
            F.cross_entropy(z[0], self.labels[0], label_smoothing=0.1) + 0.01 * z.logsumexp(-1)[counts].square().mean()
        )
        log_p = (z / 0.7).log_softmax(-1)
        picked = log_p.gather(-1, self.labels.clamp(min=0)[..., None])[..., 0]
        return loss, torch.stack([picked, -(log_p.exp() * log_p).sum(-1)]) * counts

    def softmax(self, dtype: torch.dtype) -> Iterator[Row]:
        length, columns = self.labels.shape[1], self.columns
        loss_options: Any = {"vocab": self.vocab, "softcap": 9.0, "label_smoothing": 0.1, "z_loss": 0.01}
        token_options: Any = {"vocab": self.vocab, "softcap": 9.0, "temperature": 0.7, "entropy": True}
        whole = leaves([2 * self.draw(1, length, self.padded)], torch.float64)
        ours, (loss, tokens) = leaves([whole[0][..., columns]], dtype), self._token_formulas(whole[0])
        sides: tuple[Any, Any, Any] = ours, whole, lambda grad: [grad[..., columns]]
        yield self.compare("cross_entropy", dl.cross_entropy(ours[0], self.labels, **loss_options), loss, *sides)
        in_place = dl.cross_entropy(ours[0].clone(), self.labels, overwrite_logits=True, **loss_options)
        yield self.compare("cross_entropy over its logits", in_place, loss, *sides)
        found: Any = dl.token_log_probs(ours[0], self.labels, **token_options)
        yield self.compare("token_log_probs", torch.stack(found[:2]), tokens, *sides)

        weights, real = self.draw(1, length, self.padded), ours[0][..., : max(0, SIZE - columns.start)].shape[-1]
        local = (dl.vocab_parallel_log_softmax(ours[0], vocab=self.vocab) * weights[..., columns])[..., :real].sum(-1)
        plain = (whole[0][..., :SIZE].log_softmax(-1) * weights[..., :SIZE]).sum(-1)
        yield self.compare("vocab_parallel_log_softmax", sum_over(local, self.tp), plain, *sides)

        whole = leaves([self.draw(length, WIDTH), self.draw(self.padded, WIDTH) / 4], torch.float64)
        rows = slice(self.tp.rank() * length // self.layout.tp, (self.tp.rank() + 1) * length // self.layout.tp)
        ours, (loss, tokens) = (
            leaves([whole[0][rows], whole[1][columns]], dtype),
            self._token_formulas(F.linear(*whole)[None]),
        )
        sides = ours, whole, lambda hidden, weight: [hidden[rows], weight[columns]]
        for schedule in ("keep", "chunk", "recompute"):
            head: Any = {
                "sequence_parallel": True,
                "schedule": schedule,
                "chunk_size": None if schedule == "keep" else 5,
            }
            found = dl.linear_cross_entropy(ours[0], ours[1], self.labels[0], **head, **loss_options)
            yield self.compare(f"linear_cross_entropy, {schedule}", found, loss, *sides)
            if schedule != "chunk":
                found = dl.linear_token_log_probs(ours[0], ours[1], self.labels[0], **head, **token_options)
                yield self.compare(f"linear_token_log_probs, {schedule}", torch.stack(found[:2]), tokens[:, 0], *sides)

    def sequences_over_cp(self) -> Iterator[Row]:
        labels, positions = self.labels, self.positions
        options: Any = {"vocab": self.vocab, "cp_group": self.cp, "cu_seqlens": self.cu_seqlens}
        whole = leaves([self.draw(1, labels.shape[1], self.padded)], torch.float64)
        ours, logits = leaves([whole[0][:, positions, self.columns]], torch.float32), whole[0][0, :, :SIZE]
        sides: tuple[Any, Any, Any] = ours, whole, lambda grad: [grad[:, positions, self.columns]]
        sources = torch.cat([sequence[:-1] for sequence in self.sequences])
        plain = F.cross_entropy(logits[sources], labels[0, sources + 1])
        yield self.compare(
            "dist_cross_entropy, packed", dl.dist_cross_entropy(ours[0], labels, **options), plain, *sides
        )
        plain = torch.stack([-F.cross_entropy(logits[s], labels[0, s], reduction="sum") for s in self.sequences])
        sums = dl.compute_log_probs(ours[0], labels[:, positions], **options).sums
        yield self.compare("compute_log_probs, packed", sums, plain, *sides)
        reference = plain.detach() + self.draw(3)
        sums, ratios = dl.compute_log_probs(ours[0], labels[:, positions], **options).sums, plain - reference
        preference = losses.preference_losses(sums[:2], sums[1:], reference[:2], reference[1:])
        yield self.compare("preference_losses", preference, -F.logsigmoid(0.1 * (ratios[:2] - ratios[1:])), *sides)

        whole = leaves([self.draw(1, labels.shape[1], WIDTH), self.draw(self.padded, WIDTH) / 4], torch.float64)
        ours, logits = leaves([whole[0][:, positions], whole[1][self.columns]], torch.float32), F.linear(*whole)[0]
        ours[1].register_hook(lambda grad: all_reduce(grad, self.cp))  # as DDP would
        sides = ours, whole, lambda hidden, weight: [hidden[:, positions], weight[self.columns]]
        plain = torch.stack([-F.cross_entropy(logits[s, :SIZE], labels[0, s], reduction="sum") for s in self.sequences])
        sums = dl.linear_compute_log_probs(ours[0], ours[1], labels[:, positions], **options).sums
        yield self.compare("linear_compute_log_probs, packed", sums, plain, *sides)

    def sentence_order(self) -> Iterator[Row]:
        whole, orders = leaves([self.draw(7, 2)], torch.float64), torch.arange(7, device=self.device) % 3 - 1
        ours, plain = leaves(whole, torch.float32), F.cross_entropy(whole[0], orders, ignore_index=-1)
        loss = losses.sentence_order_prediction_loss(ours[0], orders)
        yield self.compare("sentence_order_prediction_loss", loss, plain, ours, whole, lambda grad: [grad])

    def ranking(self) -> Iterator[Row]:
        counts = [3 + rank for rank in range(self.layout.dp)]
        start, total = sum(counts[: self.dp.rank()]), sum(counts)
        mine = slice(start, start + counts[self.dp.rank()])
        whole = leaves([self.draw(total, *shape, WIDTH) / 8 for shape in ((), (), (2,))], torch.float64)
        (q, p, n), ours = whole, leaves([x[mine] for x in whole], torch.float32)
        sides, hard = (ours, whole, lambda *grads: [grad[mine] for grad in grads]), (q[:, None] * n).sum(-1)
        own = torch.arange(total, device=self.device)
        for name, local, scores, targets in [
            (
                "in_batch_losses",
                losses.in_batch_losses(*ours, gather_group=self.dp),
                20 * torch.cat([q @ p.T, hard], 1),
                own,
            ),
            (
                "hard_negative_losses",
                losses.hard_negative_losses(*ours),
                50 * torch.cat([(q * p).sum(1, True), hard], 1),
                own * 0,
            ),
        ]:
            everyone = sum_over(local.sum(), self.dp)
            yield self.compare(name, everyone, F.cross_entropy(scores, targets, reduction="sum"), *sides)

    def embeddings(self) -> Iterator[Row]:
        whole, ids = leaves([self.draw(SIZE, WIDTH + 1)], torch.float64), self.labels.clamp(min=0)
        for kind in (dl.VocabParallelEmbedding1D, dl.Embedding1D):
            split = kind(SIZE, WIDTH + 1, 0, group=self.tp, weight=whole[0].float())
            dim = vars(split.weight)["partition_dim"]
            cut = dim, split.start, split.weight.shape[dim]
            sides = [split.weight], whole, lambda grad, cut=cut: [grad.narrow(*cut)]
            yield self.compare(kind.__name__, split(ids), F.embedding(ids, whole[0], 0), *sides)

    def experts(self, dtype: torch.dtype) -> Iterator[Row]:
        count, ffn, tp = 4 * self.layout.ep, 16 * self.layout.tp, self.layout.tp
        counts, rank = [9 + rank for rank in range(self.layout.ranks)], dist.get_rank()
        mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        shapes = (sum(counts), WIDTH), (count, WIDTH), (count, 2, ffn, WIDTH), (count, WIDTH, ffn)
        x, gate, fc1, fc2 = whole = leaves([self.draw(*shape) / 2 for shape in shapes], torch.float64)
        probs, pre = (x @ gate.T).softmax(-1), torch.einsum("th,egfh->gtef", x, fc1)
        chosen = torch.zeros_like(probs).scatter(1, probs.topk(2).indices, 1)
        plain = torch.einsum("te,tef,ehf->th", probs * chosen, F.silu(pre[0]) * pre[1], fc2)
        balance = count * (probs.mean(0) * chosen.mean(0) / 2).sum()

        experts = moe.Experts(count, WIDTH, ffn, ep_group=self.ep, tp_group=self.tp)
        layer = moe.MoeLayer(WIDTH, count, moe.TopKRouter(2), experts, balance_group=dist.group.WORLD).to(
            self.device, dtype
        )

        def cut(x: Tensor, gate: Tensor, fc1: Tensor, fc2: Tensor) -> list[Tensor]:
            local, part = list(experts.local), self.tp.rank()
            return [x[mine], gate, fc1[local].chunk(tp, 2)[part].flatten(1, 2), fc2[local].chunk(tp, 2)[part]]

        tokens, *weights = cut(*whole)
        inputs = [*leaves([tokens], dtype), *layer.parameters()]
        for parameter, weight, group in zip(
            inputs[1:], weights, (dist.group.WORLD, self.expert_dp, self.expert_dp), strict=True
        ):
            parameter.data.copy_(weight)
            parameter.register_hook(lambda grad, group=group: all_reduce(grad, group))  # as DDP would
        result = layer(inputs[0])
        output = F.pad(result.output.float(), (0, 0, mine.start, len(x) - mine.stop))
        output = sum_over(output, dist.group.WORLD)
        yield self.compare("MoeLayer", output + result.aux_loss, plain + balance, inputs, whole, cut)


def check_ops(problems: Problems) -> list[Row]:
    by_dtype = [row for check in (problems.softmax, problems.experts) for dtype in LIMITS for row in check(dtype)]
    others = problems.sequences_over_cp, problems.sentence_order, problems.ranking, problems.embeddings
    return [*by_dtype, *(row for check in others for row in check())]
