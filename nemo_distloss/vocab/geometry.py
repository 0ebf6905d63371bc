"""Which ids of the vocabulary each rank holds."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_count, check_values
from nemo_distloss.distributed.groups import Group, rank_in, resolve, size_of
from nemo_distloss.kernels.interface import LABEL_WRAP, MAX_VOCABULARY

IGNORE_INDEX = -100  # the label of a token that is in no loss, as in torch


@dataclass(frozen=True)
class Vocab:
    """A vocabulary split by columns over a tensor-parallel group.

    Shards have equal widths, as in Megatron, or, if ``size`` is given, ``ceil(size / ranks)`` columns
    with a short tail. Any other split raises on every rank.

    Args:
        size: The real vocabulary. Columns past it are padding and take no part in anything.
            ``None`` means that every column is real.
        group: A process group, ``None`` for no communication, or ``"auto"`` for Megatron's
            tensor-parallel group if ``parallel_state`` is initialised.
    """

    size: int | None = None
    group: Group = "auto"

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("size", self.size)


def even_split(size: int, rank: int, ranks: int) -> tuple[int, int]:
    """The start and length of a rank's part, when each takes ``ceil(size / ranks)`` while there is any."""
    pitch = -(-size // ranks)
    return min(rank * pitch, size), max(0, min(pitch, size - rank * pitch))


@dataclass(frozen=True)
class Shard:
    """This rank's columns, as far as it can tell from their number alone."""

    group: ProcessGroup | None
    size: int  # the real vocabulary
    size_given: bool
    width: int  # columns here
    start: int  # the id of the first
    valid: int  # how many of them are real

    @staticmethod
    def of(vocab: Vocab | None, width: int) -> "Shard":
        vocab = Vocab() if vocab is None else vocab
        if not isinstance(vocab, Vocab):
            raise TypeError(f"vocab must be a Vocab or None, got {vocab!r}")
        group = resolve(vocab.group, "tp")
        ranks = size_of(group)
        size = width * ranks if vocab.size is None else vocab.size
        if group is None and not 0 < size <= width:
            raise ValueError(f"a vocabulary of {max(size, 1)} needs at least as many columns, got {width}")
        if size > MAX_VOCABULARY:
            raise ValueError(f"the vocabulary may have at most {MAX_VOCABULARY} tokens, got {size}")
        start = rank_in(group) * max(width, -(-size // ranks))
        return Shard(group, size, vocab.size is not None, width, start, max(0, min(width, size - start)))

    @property
    def pitch(self) -> int:
        """The most real columns that any rank would have without padding. All ranks agree on it."""
        return max(1, -(-self.size // size_of(self.group)))

    def check_widths(self, widths: Tensor) -> None:
        """Given every rank's width, raise alike on all of them unless the split is one that we know."""
        ranks = len(widths)
        ok = (widths == widths[0]).all()
        rule = "the shards of the vocabulary must have equal widths unless Vocab.size is given"
        if self.size_given:
            pitch = -(-self.size // ranks)
            tail = (self.size - pitch * torch.arange(ranks, device=widths.device)).clamp(0, pitch)
            ok = (ok & (widths[0] >= pitch)) | (widths == tail).all()
            rule = (
                f"the shards of a vocabulary of {self.size} must have equal widths of at least {pitch}, "
                f"or widths of {pitch} with a short tail"
            )
        check_values(ok, rule, lambda: widths.long().tolist())

    def check_labels(self, labels: Tensor) -> None:
        """``labels`` as from ``counted_labels``."""
        ok = labels < self.size
        rule = f"labels must be in [0, {self.size}) or equal ignore_index"
        check_values(ok, rule, lambda: _original(int(labels[~ok][0])))


def _original(label: int) -> int:
    return label - LABEL_WRAP if label > LABEL_WRAP // 2 else label
