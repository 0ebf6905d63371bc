"""The softmax op and the fused head. Ours need torch alone; a peer joins if it is installed."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

import nemo_distloss as dl
from nemo_distloss._environment import import_megatron
from nemo_distloss.cli.bench.measure import Case, with_gradients

OURS = "nemo_distloss"
Loss = Callable[[Tensor, Tensor], Tensor]


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _plain(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def _megatron() -> dict[str, Loss]:
    if not _installed("megatron"):
        return {}
    import_megatron()
    from megatron.core import parallel_state
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    parallel_state.initialize_model_parallel(dist.get_world_size())
    fused = partial(fused_vocab_parallel_cross_entropy, tp_group=parallel_state.get_tensor_model_parallel_group())
    return {
        "Megatron": lambda logits, labels: vocab_parallel_cross_entropy(logits[:, None], labels[:, None]).mean(),
        "Megatron, fused": lambda logits, labels: fused(logits[:, None], labels[:, None]).mean(),
    }


def cross_entropy(device: torch.device, shrink: int) -> Case:
    ranks, gpu = dist.get_world_size(), device.type == "cuda"
    rows, size = (8192 // shrink, 131072 // shrink) if gpu else (2048 // shrink, 65536 // shrink)
    labels, vocab = torch.randint(size, (rows,), device=device), dl.Vocab(group=dist.group.WORLD)
    source = torch.randn(rows, size // ranks, device=device, dtype=torch.bfloat16)
    logits, touched = source.clone().requires_grad_(), source.clone()
    losses: dict[str, Loss] = {
        OURS: partial(dl.cross_entropy, vocab=vocab),
        f"{OURS}, over the logits": partial(dl.cross_entropy, vocab=vocab, overwrite_logits=True),
        **_megatron(),
    }
    if ranks == 1:
        losses |= {"torch.compile": torch.compile(_plain), "F.cross_entropy": _plain}
    if ranks == 1 and gpu and _installed("liger_kernel"):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        losses["Liger-Kernel"] = LigerCrossEntropyLoss()
    floors: dict[str, Callable[[], object]]
    if gpu:  # a copy moves them twice
        floors = {
            "move the logits three times": lambda: (
                touched.copy_(source),
                touched[: rows // 2].copy_(source[: rows // 2]),
            )
        }
    else:
        floors = {
            "one read and one copy": lambda: (source.view(torch.float32).sum(), source.clone()),
            "the same, into touched memory": lambda: (source.view(torch.float32).sum(), touched.copy_(source)),
        }
    contenders = {name: with_gradients(lambda x, f=loss: f(x, labels), logits) for name, loss in losses.items()}
    title = f"cross_entropy, {rows} x {size}, bf16" + (f", TP {ranks}" if ranks > 1 else "")
    return Case(title, contenders, floors, [logits], 2e-2, prepare=lambda: logits.detach().copy_(source))


class _Head:
    def __init__(self, device: torch.device, shrink: int, shape: tuple[int, int, int] | None = None) -> None:
        gpu = device.type == "cuda"
        shape = shape or ((8192, 4096, 131072) if gpu else (4096, 512, 50304))
        rows, width, size = (n // shrink for n in shape)
        dtype, self.tolerance = (
            (torch.bfloat16, 3e-2) if gpu else (torch.float32, 5e-3)
        )  # Megatron's fused rounds to bf16
        hidden, weight = (torch.randn(n, width, device=device, dtype=dtype) for n in (rows, size))
        self.inputs = hidden.requires_grad_(), (weight / width**0.5).requires_grad_()
        self.labels = torch.randint(size, (rows,), device=device)
        self.title = f"{rows} x {width} x {size}, {'bf16' if gpu else 'fp32'}"

    def products(self, count: int) -> dict[str, Callable[[], object]]:
        """Whole products into memory that already exists."""
        hidden, weight = (x.detach() for x in self.inputs)
        logits, hidden_grad, weight_grad = hidden @ weight.T, hidden.clone(), weight.clone()

        def run() -> None:
            for _ in range(count - 2):
                torch.mm(hidden, weight.T, out=logits)
            torch.mm(logits, weight, out=hidden_grad)
            torch.mm(logits.T, hidden, out=weight_grad)

        return {f"{count} bare products": run}

    def case(self, title: str, losses: dict[str, Loss], products: int = 0) -> Case:
        contenders = {name: with_gradients(loss, *self.inputs) for name, loss in losses.items()}
        floors = self.products(products) if products else {}
        return Case(f"{title}, {self.title}", contenders, floors, self.inputs, self.tolerance)


def linear_cross_entropy(device: torch.device, shrink: int, shape: tuple[int, int, int] | None = None) -> Case:
    head = _Head(device, shrink, shape)
    labels = head.labels

    def unfused(loss: Loss) -> Loss:
        return lambda hidden, weight: loss(hidden @ weight.T, labels)

    losses: dict[str, Loss] = {OURS: lambda hidden, weight: dl.linear_cross_entropy(hidden, weight, labels)}
    losses |= {name: unfused(loss) for name, loss in _megatron().items()}
    losses["torch.compile"] = torch.compile(unfused(_plain))
    if hasattr(F, "linear_cross_entropy"):
        chunked = torch.nn.LinearCrossEntropyOptions()
        losses["F.linear_cross_entropy"] = lambda hidden, weight: F.linear_cross_entropy(hidden, weight, labels)
        losses["F.linear_cross_entropy, chunked"] = lambda h, w: F.linear_cross_entropy(h, w, labels, options=chunked)
    if device.type == "cuda" and _installed("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        losses["Liger-Kernel"] = lambda hidden, weight: LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels)
    if device.type == "cuda" and _installed("cut_cross_entropy"):
        import cut_cross_entropy

        # By default it leaves out small gradients, which is another function than ours.
        losses["cut-cross-entropy"] = lambda h, w: cut_cross_entropy.linear_cross_entropy(h, w, labels, filter_eps=None)
    return head.case("linear_cross_entropy", losses, products=3)


def linear_cross_entropy_shard(device: torch.device, shrink: int) -> Case:
    """One rank of Llama 3 at TP 4 and CP 2."""
    return linear_cross_entropy(device, shrink, (4096, 4096, 32064))


def linear_cross_entropy_ignored(device: torch.device, shrink: int) -> Case:
    head = _Head(device, shrink)
    sparse = head.labels.masked_fill(torch.randperm(len(head.labels), device=device) < 0.85 * len(head.labels), -100)
    case = head.case("linear_cross_entropy with 85% ignored", {OURS: partial(dl.linear_cross_entropy, labels=sparse)})
    case.floors["the same with none ignored"] = with_gradients(
        partial(dl.linear_cross_entropy, labels=head.labels), *head.inputs
    )
    return case


def _with_entropy(tokens: Sequence[Any]) -> Tensor:
    return (tokens[0] + 0.1 * tokens[1]).mean()


def linear_long(device: torch.device, shrink: int) -> Case:
    """Memory with ten times the tokens, from one run each."""
    head = _Head(device, shrink, (40960, 512, 50304))
    case = head.case(
        "ten times the tokens", {"linear_cross_entropy": partial(dl.linear_cross_entropy, labels=head.labels)}
    )
    case.contenders["linear_token_log_probs"] = with_gradients(
        lambda hidden, weight: _with_entropy(dl.linear_token_log_probs(hidden, weight, head.labels, entropy=True)),
        *head.inputs,
    )
    case.timed = False
    return case


def linear_token_log_probs(device: torch.device, shrink: int) -> Case:
    head = _Head(device, shrink)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        log_p = (hidden @ weight.T).float().log_softmax(-1)
        return _with_entropy([log_p.gather(1, head.labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)])

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return _with_entropy(dl.linear_token_log_probs(hidden, weight, head.labels, entropy=True))

    losses: dict[str, Loss] = {OURS: ours, "torch.compile": torch.compile(plain)}
    return head.case("linear_token_log_probs with entropy", losses, products=4)


def sequence_log_probs(device: torch.device, shrink: int) -> Case:
    head = _Head(device, shrink, (8 * 1024, 512, 50304))
    labels = head.labels.view(8, -1).clone()
    labels[:, : labels.shape[1] // 2] = -100

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        picked = (hidden @ weight.T).float().log_softmax(-1).gather(1, head.labels[:, None]).view_as(labels)
        return (picked * (labels >= 0)).sum(1).square().mean()

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return dl.linear_compute_log_probs(hidden.unflatten(0, (8, -1)), weight, labels).sums.square().mean()

    return head.case(
        "linear_compute_log_probs, 8 sequences, half prompt", {OURS: ours, "log-softmax and gather": plain}
    )
