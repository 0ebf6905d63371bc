"""The fused head under each schedule. Ours need torch alone; a peer joins if it is installed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

import nemo_distloss as dl
from nemo_distloss.cli.bench.measure import Case, with_gradients
from nemo_distloss.cli.bench.softmax import OURS, Loss, installed, megatron_losses, plain_cross_entropy
from nemo_distloss.vocab.formula import TokenLogProbs
from nemo_distloss.vocab.geometry import IGNORE_INDEX
from nemo_distloss.vocab.head.plan import Schedule

Shape: TypeAlias = tuple[int, int, int]  # tokens, hidden size, vocabulary

_CPU_SHAPE = (4096, 512, 50304)
_GPU_SHAPE = (8192, 4096, 131072)
_ENTROPY_BONUS = 0.1


class Inputs:
    def __init__(self, device: torch.device, shrink: int, shape: Shape | None = None) -> None:
        on_gpu = device.type == "cuda"
        rows, width, size = (n // shrink for n in shape or (_GPU_SHAPE if on_gpu else _CPU_SHAPE))
        dtype = torch.bfloat16 if on_gpu else torch.float32
        self.hidden = torch.randn(rows, width, device=device, dtype=dtype).requires_grad_()
        self.weight = torch.randn(size, width, device=device, dtype=dtype).div_(width**0.5).requires_grad_()
        self.labels = torch.randint(size, (rows,), device=device)
        self.tolerance = 3e-2 if on_gpu else 5e-3  # Megatron's fused loss rounds to bf16
        self.title = f"{rows} x {width} x {size}, {'bf16' if on_gpu else 'fp32'}"

    def _gemms(self, counts: Sequence[int]) -> dict[str, Callable[[], object]]:
        """Whole GEMMs into memory that already exists."""
        if not counts:
            return {}
        hidden = self.hidden.detach()
        weight = self.weight.detach()
        logits = hidden @ weight.T
        hidden_grad = hidden.clone()
        weight_grad = weight.clone()

        def run(count: int) -> None:
            for _ in range(count - 2):
                torch.mm(hidden, weight.T, out=logits)
            torch.mm(logits, weight, out=hidden_grad)
            torch.mm(logits.T, hidden, out=weight_grad)

        return {f"{count} bare GEMMs": partial(run, count) for count in counts}

    def case(self, title: str, losses: dict[str, Loss], gemms: Sequence[int] = ()) -> Case:
        factors = self.hidden, self.weight
        contenders = {name: with_gradients(loss, *factors) for name, loss in losses.items()}
        return Case(f"{title}, {self.title}", contenders, self._gemms(gemms), factors, self.tolerance)


def _under_each(loss: Callable[..., Tensor], *schedules: Schedule) -> dict[str, Loss]:
    return {f"{OURS}, {schedule}": partial(loss, schedule=schedule) for schedule in schedules}


def _peers(labels: Tensor) -> dict[str, Loss]:
    def unfused(loss: Loss) -> Loss:
        return lambda hidden, weight: loss(hidden @ weight.T, labels)

    losses = {name: unfused(loss) for name, loss in megatron_losses().items()}
    losses["torch.compile"] = torch.compile(unfused(plain_cross_entropy))
    if hasattr(F, "linear_cross_entropy"):
        chunked = torch.nn.LinearCrossEntropyOptions()
        losses["F.linear_cross_entropy"] = lambda hidden, weight: F.linear_cross_entropy(hidden, weight, labels)
        losses["F.linear_cross_entropy, chunked"] = lambda h, w: F.linear_cross_entropy(h, w, labels, options=chunked)
    if labels.is_cuda and installed("liger_kernel"):
        losses["Liger-Kernel"] = partial(_liger, labels=labels)
    if labels.is_cuda and installed("cut_cross_entropy"):
        losses["cut-cross-entropy"] = partial(_cut_cross_entropy, labels=labels)
    return losses


def _liger(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels)


def _cut_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """By default it leaves out small gradients, which is another function than ours."""
    import cut_cross_entropy

    return cut_cross_entropy.linear_cross_entropy(hidden, weight, labels, filter_eps=None)


def linear_cross_entropy(device: torch.device, shrink: int, shape: Shape | None = None) -> Case:
    inputs = Inputs(device, shrink, shape)
    ours = _under_each(partial(dl.linear_cross_entropy, labels=inputs.labels), "chunk", "keep", "recompute")
    return inputs.case("linear_cross_entropy", ours | _peers(inputs.labels), gemms=(3, 4))


def linear_cross_entropy_ignored(device: torch.device, shrink: int) -> Case:
    inputs = Inputs(device, shrink)
    rows = len(inputs.labels)
    sparse = inputs.labels.masked_fill(torch.randperm(rows, device=device) < 0.85 * rows, IGNORE_INDEX)
    case = inputs.case("linear_cross_entropy with 85% ignored", {OURS: partial(dl.linear_cross_entropy, labels=sparse)})
    dense = partial(dl.linear_cross_entropy, labels=inputs.labels)
    case.floors["the same with none ignored"] = with_gradients(dense, inputs.hidden, inputs.weight)
    return case


def _plain_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor) -> TokenLogProbs:
    log_p = (hidden @ weight.T).float().log_softmax(-1)
    return TokenLogProbs(log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1), labels >= 0)


def _with_entropy(tokens: TokenLogProbs, losses: Tensor) -> Tensor:
    assert tokens.entropy is not None
    return losses - _ENTROPY_BONUS * tokens.entropy


def _clipped_ratio(tokens: TokenLogProbs, old_log_probs: Tensor, advantages: Tensor) -> Tensor:
    ratio = (tokens.log_probs - old_log_probs).exp()
    return _with_entropy(tokens, -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages))


def sum_over_tokens(device: torch.device, shrink: int) -> Case:
    inputs = Inputs(device, shrink)
    labels = inputs.labels
    with torch.no_grad():
        log_probs = dl.linear_token_log_probs(inputs.hidden, inputs.weight, labels).log_probs
    # Half of the ratios are clipped, and none lies so near the border that rounding would decide.
    old_log_probs = log_probs + 0.4 * (torch.arange(len(labels), device=device) % 2)
    per_token = old_log_probs, torch.randn_like(log_probs)

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return (
            dl.Head.from_hidden(hidden, weight).sum_over_tokens(_clipped_ratio, labels, *per_token, entropy=True).loss
        )

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        return _clipped_ratio(_plain_log_probs(hidden, weight, labels), *per_token).sum()

    losses: dict[str, Loss] = {OURS: ours, "torch.compile": torch.compile(plain)}
    return inputs.case("a clipped-ratio loss with entropy", losses, gemms=(3,))


def _log_probs_loss(hidden: Tensor, weight: Tensor, labels: Tensor, schedule: Schedule = "auto") -> Tensor:
    tokens = dl.linear_token_log_probs(hidden, weight, labels, entropy=True, schedule=schedule)
    return _with_entropy(tokens, -tokens.log_probs).mean()


def linear_token_log_probs(device: torch.device, shrink: int) -> Case:
    inputs = Inputs(device, shrink)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        tokens = _plain_log_probs(hidden, weight, inputs.labels)
        return _with_entropy(tokens, -tokens.log_probs).mean()

    losses = _under_each(partial(_log_probs_loss, labels=inputs.labels), "recompute", "keep")
    losses["torch.compile"] = torch.compile(plain)
    return inputs.case("linear_token_log_probs with entropy", losses, gemms=(3, 4))


def linear_long(device: torch.device, shrink: int) -> Case:
    """Memory with ten times the tokens, from one run each."""
    inputs = Inputs(device, shrink, (40960, 512, 50304))
    losses: dict[str, Loss] = {
        "linear_cross_entropy": partial(dl.linear_cross_entropy, labels=inputs.labels),
        "linear_token_log_probs": partial(_log_probs_loss, labels=inputs.labels),
    }
    case = inputs.case("ten times the tokens", losses)
    case.timed = False
    return case


def sequence_log_probs(device: torch.device, shrink: int) -> Case:
    inputs = Inputs(device, shrink, (8 * 1024, 512, 50304))
    labels = inputs.labels.view(8, -1).clone()
    labels[:, : labels.shape[1] // 2] = -100

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        picked = (hidden @ weight.T).float().log_softmax(-1).gather(1, inputs.labels[:, None]).view_as(labels)
        return (picked * (labels >= 0)).sum(1).square().mean()

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return dl.linear_compute_log_probs(hidden.unflatten(0, (8, -1)), weight, labels).sums.square().mean()

    losses: dict[str, Loss] = {OURS: ours, "log-softmax and gather": plain}
    return inputs.case("linear_compute_log_probs, 8 sequences, half prompt", losses)
