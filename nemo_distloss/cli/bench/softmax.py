"""Cross-entropy from logits. Ours need torch alone; a peer joins if it is installed."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

import nemo_distloss as dl
from nemo_distloss._environment import import_megatron
from nemo_distloss.cli.bench.measure import Case, with_gradients

OURS = "nemo_distloss"
Loss = Callable[[Tensor, Tensor], Tensor]


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def plain_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def _liger(logits: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()(logits, labels)


def megatron_losses() -> dict[str, Loss]:
    if not installed("megatron"):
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
        **megatron_losses(),
    }
    if ranks == 1:
        losses |= {"torch.compile": torch.compile(plain_cross_entropy), "F.cross_entropy": plain_cross_entropy}
    if ranks == 1 and gpu and installed("liger_kernel"):
        losses["Liger-Kernel"] = _liger
    floors: dict[str, Callable[[], object]]
    if gpu:  # a copy moves them twice
        floors = {
            "move the logits three times": lambda: (
                touched.copy_(source),
                touched[: rows // 2].copy_(source[: rows // 2]),
            )
        }
    else:
        floors = {"one read and one copy": lambda: (source.view(torch.float32).sum(), touched.copy_(source))}
    contenders = {name: with_gradients(lambda x, f=loss: f(x, labels), logits) for name, loss in losses.items()}
    title = f"cross_entropy, {rows} x {size}, bf16" + (f", TP {ranks}" if ranks > 1 else "")
    return Case(title, contenders, floors, [logits], 2e-2, prepare=lambda: logits.detach().copy_(source))
