"""Takes a ``DTensor`` that is sharded over the vocabulary as its local part and a ``Vocab``.

``to_local`` is differentiable, so the input gets a ``DTensor`` gradient with its own placements.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_distloss._checks import check_values, is_dtensor
from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.distributed.groups import resolve
from nemo_distloss.vocab.geometry import Vocab


def local_columns(name: str, tensor: Any, dim: int, vocab: Vocab | None) -> tuple[Tensor, Vocab]:
    """``tensor`` is a ``DTensor`` whose dimension ``dim`` is the vocabulary."""
    mesh = tensor.device_mesh
    placement, *others = tensor.placements
    is_plain_shard = type(placement).__name__ == "Shard" and placement.dim % tensor.dim() == dim % tensor.dim()
    if others or not is_plain_shard:
        raise ValueError(
            f"a DTensor {name} must be sharded over the vocabulary alone, as (Shard(dim={dim % tensor.dim()}),) on a "
            f"mesh of one dimension, got {tensor.placements}"
        )
    vocab = vocab or Vocab()
    group = mesh.get_group()
    if vocab.group != "auto":
        given = [dist.get_rank()] if vocab.group is None else dist.get_process_group_ranks(vocab.group)
        if given != dist.get_process_group_ranks(group):
            raise ValueError(f"vocab's group has the ranks {given}, and {name} is sharded over {mesh.mesh.tolist()}")
    columns = tensor.shape[dim]
    has_short_tail = columns % mesh.size() != 0
    return tensor.to_local(), Vocab(vocab.size or (columns if has_short_tail else None), group)


def _check_same_on_every_rank(hidden: Tensor, vocab: Vocab) -> None:
    """FSDP2 shards a weight in the same way, but over ranks that have different tokens. It costs one all-gather."""
    if (group := resolve(vocab.group, "tp")) is None or hidden.dim() == 0:
        return
    rows = hidden.detach().reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
    sums = all_gather(rows.nansum(0, dtype=torch.float32)[None], group)
    rule = (
        "with a weight that is sharded over the vocabulary, hidden must be the same on every rank of its mesh. "
        "Under FSDP2, call the loss inside the forward of the module that gathers the weight"
    )
    check_values(~((sums - sums[0]).abs() > 1e-3 * sums.abs().max()), rule, lambda: "different ones")


def local_factors(
    hidden: Any, weight: Any, bias: Any, vocab: Vocab | None, sequence_parallel: bool, prefix: str
) -> tuple[Tensor, Tensor, Tensor | None, Vocab, bool]:
    """The same arguments of the fused head, for a ``weight`` that is a ``DTensor``."""
    mesh = weight.device_mesh
    for name, other in {"hidden": hidden, "bias": bias}.items():
        if is_dtensor(other) and other.device_mesh != mesh:
            raise ValueError(f"{prefix}{name} must be on the mesh of {prefix}weight, {mesh}, got {other.device_mesh}")
    if bias is not None and not is_dtensor(bias):
        raise TypeError(f"{prefix}weight is a DTensor, so {prefix}bias must be one too")
    local_weight, vocab = local_columns(f"{prefix}weight", weight, 0, vocab)
    local_bias = None if bias is None else local_columns(f"{prefix}bias", bias, 0, vocab)[0]
    if is_dtensor(hidden):
        return hidden.full_tensor(), local_weight, local_bias, vocab, False
    if not sequence_parallel and isinstance(hidden, Tensor):
        _check_same_on_every_rank(hidden, vocab)
    return hidden, local_weight, local_bias, vocab, sequence_parallel


def sharded_like(local: Tensor, like: Any) -> Tensor:
    """A result in the shape of a ``DTensor``'s local part, as a ``DTensor`` again."""
    strides = torch.empty(like.shape, device="meta").stride()
    return type(like).from_local(
        local.contiguous(), like.device_mesh, like.placements, shape=like.shape, stride=strides
    )
