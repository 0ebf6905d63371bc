"""``nn.Embedding``, split over a tensor-parallel group by rows or by columns."""

import importlib
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nemo_distloss._checks import check_count, check_integer, check_positive, check_shape, check_values
from nemo_distloss.distributed.collectives import all_gather, gather_whole, pad_to, sum_over
from nemo_distloss.distributed.groups import Group, rank_in, resolve, size_of
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.geometry import Vocab, even_split


class _SplitEmbedding(nn.Module):
    """Each rank takes ``ceil(size / ranks)`` of the split dimension while there is any."""

    _split: ClassVar[int]

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        group: Group = "auto",
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        weight: Tensor | None = None,
        init_method: Callable[[Tensor], object] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("num_embeddings", num_embeddings)
        check_count("embedding_dim", embedding_dim)
        if sparse:
            raise ValueError("sparse=True is not supported: Megatron's DDP and optimizers need dense gradients")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx must be in [{-num_embeddings}, {num_embeddings}), got {padding_idx}")
        if max_norm is not None:
            check_positive("max_norm", max_norm)
        if weight is not None and init_method is not None:
            raise ValueError("give weight or init_method, not both")
        self.num_embeddings, self.embedding_dim, self.group = num_embeddings, embedding_dim, resolve(group, "tp")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq

        shape = num_embeddings, embedding_dim
        if weight is None:
            weight = torch.empty(shape, device=device, dtype=dtype)
            (init_method or nn.init.normal_)(weight)
            if self.padding_idx is not None:
                weight[self.padding_idx] = 0
        check_shape("weight", weight, shape, getattr(weight, "device", torch.device("cpu")))
        self.start, length = even_split(shape[self._split], rank_in(self.group), size_of(self.group))
        part = weight.detach().narrow(self._split, self.start, length)
        self.weight = nn.Parameter(part.to(device, dtype, copy=True).contiguous())
        self._mark()

    def _mark(self) -> None:
        """Megatron's attributes. torch drops them whenever it makes a new parameter, as in the two methods below."""
        vars(self.weight).update(tensor_model_parallel=True, partition_dim=self._split, partition_stride=1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)._mark()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    @classmethod
    def from_native_module(cls, module: nn.Embedding, group: Group = "auto", **options: Any) -> Any:
        """This rank's part of ``module``, which must be the same on every rank, with all its options."""
        if not isinstance(module, nn.Embedding):
            raise TypeError(f"module must be an nn.Embedding, got {type(module).__name__}")
        names = (
            "num_embeddings",
            "embedding_dim",
            "padding_idx",
            "max_norm",
            "norm_type",
            "scale_grad_by_freq",
            "sparse",
        )
        split = cls(**{name: getattr(module, name) for name in names}, group=group, weight=module.weight, **options)
        return split.requires_grad_(module.weight.requires_grad).train(module.training)

    def _check(self, ids: Tensor) -> Tensor:
        check_integer("ids", ids)
        ids = ids.long()
        ok = (ids >= 0) & (ids < self.num_embeddings)
        check_values(ok, f"ids must be in [0, {self.num_embeddings})", lambda: int(ids[~ok][0]))
        return ids

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """For Megatron's distributed checkpoints, which load at any other TP size."""
        mapping = importlib.import_module("megatron.core.dist_checkpointing.mapping")  # only Megatron calls this
        key, stacked = f"{prefix}weight", sorted(sharded_offsets)
        copy = 0 if self.group is not None else rank_in(resolve("auto", "tp"))
        if not self.weight.numel():
            return {key: mapping.LocalNonpersistentObject(self.weight)}
        shard = mapping.ShardedTensor(
            key=key,
            data=self.weight,
            dtype=self.weight.dtype,
            local_shape=tuple(self.weight.shape),
            global_shape=(*(count for *_, count in stacked), self.num_embeddings, self.embedding_dim),
            global_offset=(*(at for _, at, _ in stacked), *(self.start * (dim == self._split) for dim in (0, 1))),
            axis_fragmentations=None,  # the tail may be short
            replica_id=(0, copy, rank_in(resolve("auto", "dp_cp"))),
            prepend_axis_num=len(stacked),
        )
        return {key: shard}

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, local={tuple(self.weight.shape)}"


class VocabParallelEmbedding1D(_SplitEmbedding):
    """An embedding split by rows: one all-reduce forward, none backward.

    To tie it to the head, call ``linear_cross_entropy(hidden, embedding.weight, labels, vocab=embedding.vocab)``.

    Args:
        group: ``"auto"`` is Megatron's tensor-parallel group.
        weight: The whole table, of which this rank copies its part.
        init_method: Fills the whole table instead, so the values do not depend on the layout. The default
            is ``nn.Embedding``'s.

    The other arguments are those of ``nn.Embedding``.
    """

    _split = 0

    @property
    def vocab(self) -> Vocab:
        return Vocab(self.num_embeddings, self.group)

    def forward(self, ids: Tensor) -> Tensor:
        local, rows = self._check(ids) - self.start, len(self.weight)
        here = (local >= 0) & (local < rows)
        padding = None if self.padding_idx is None else self.padding_idx - self.start
        padding = padding if padding is not None and 0 <= padding < rows else None
        if rows and self.max_norm is None and not self.scale_grad_by_freq:
            found = torch.where(here[..., None], nn.functional.embedding(local * here, self.weight, padding), 0)
        else:  # a stand-in for other ranks' ids would be renormalised and counted, so select, at a host sync
            options = self.max_norm, self.norm_type, self.scale_grad_by_freq
            found = self.weight.new_zeros(*ids.shape, self.embedding_dim)
            found[here] = nn.functional.embedding(local[here], self.weight, padding, *options)
        return sum_over(found, self.group)


class Embedding1D(_SplitEmbedding):
    """An embedding split by columns. With ``gather_output``, one all-gather makes the output whole.

    The other arguments are those of ``VocabParallelEmbedding1D``.
    """

    _split = 1

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        group: Group = "auto",
        gather_output: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, group=group, **options)
        self.gather_output = gather_output

    @torch.no_grad()
    def _renormalise(self, ids: Tensor, max_norm: float) -> None:
        """As ``nn.Embedding`` does, in place, but by the norm of the whole row."""
        ids = ids.unique()
        rows = self.weight[ids].to(stat_dtype(self.weight.dtype))
        parts = all_gather(nn.functional.pad(rows, (0, 1)).norm(self.norm_type, dim=1)[None], self.group)
        norms = parts.norm(self.norm_type, dim=0)[:, None]
        self.weight[ids] = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows).to(self.weight.dtype)

    def forward(self, ids: Tensor) -> Tensor:
        ids = self._check(ids)
        if self.max_norm is not None:
            self._renormalise(ids, self.max_norm)
        found = nn.functional.embedding(ids, self.weight, self.padding_idx, scale_grad_by_freq=self.scale_grad_by_freq)
        if not self.gather_output:
            return found
        pitch = -(-self.embedding_dim // size_of(self.group))
        return gather_whole(pad_to(found, pitch, -1), self.group, -1)[..., : self.embedding_dim].contiguous()
