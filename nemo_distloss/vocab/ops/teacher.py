"""A teacher's logits, a tile at a time and in the order of the student's rows."""

import copy
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.vocab.geometry import Shard
from nemo_distloss.vocab.ops.rows import Places, TokenRows
from nemo_distloss.vocab.tiles import Linear


def _both_sizes(teacher_columns: int, size: int, padded: int) -> str:
    padding = "" if padded == size else f" (padded to {padded})"
    return f"{teacher_columns} for the teacher and {size}{padding} for the student"


def check_vocabularies(student: Shard, teacher: Shard, device: torch.device) -> None:
    """Raise on every rank unless the teacher has the student's columns, with or without the padding."""
    if teacher.size_given:
        fits = (teacher.size, teacher.start, teacher.valid) == (student.size, student.start, student.valid)
    else:
        fits = teacher.width in (student.width, student.valid)
    ours = [student.width, teacher.valid if teacher.size_given else teacher.width, fits]
    ranks = torch.tensor([ours])
    if student.group is not None:  # filled on the device, because a copy from the host would be a host sync
        ranks = all_gather(torch.cat([torch.full((1, 1), int(n), device=device) for n in ours], dim=1), student.group)
        student.check_widths(ranks[:, 0])

    def sizes() -> str:
        columns, teacher_columns, _ = ranks.sum(0).tolist()
        return _both_sizes(teacher_columns, student.size, columns)

    rule = "the teacher and the student must have one vocabulary, split alike"
    if not fits:
        raise ValueError(f"{rule}, got {sizes()}")
    check_values(ranks[:, 2] != 0, rule, sizes)


class Teacher(ABC):
    """It may be read again in backward. Autograd cannot watch its tensors, which may come from inference mode."""

    def __init__(self, dtype: torch.dtype, softcap: float | None, *tensors: Tensor | None) -> None:
        self.dtype = dtype
        self.softcap = float(softcap or 0)
        self._versions = [(each, each._version) for each in tensors if each is not None and not each.is_inference()]

    def tile(self, rows: slice, columns: slice) -> Tensor:
        """The result must not be written to, and holds until the next call."""
        if any(tensor._version != version for tensor, version in self._versions):
            raise RuntimeError("backward needs the teacher's tensors, and one was changed in place after forward")
        return self._tile(rows, columns)

    @abstractmethod
    def _tile(self, rows: slice, columns: slice) -> Tensor: ...

    @abstractmethod
    def part(self, places: Places) -> "Teacher":
        """The same teacher for these of its rows."""

    def release(self) -> None:  # noqa: B027
        """Free whatever can be made again."""


class TeacherLogits(Teacher):
    def __init__(self, logits: TokenRows, softcap: float | None) -> None:
        super().__init__(logits.tensor.dtype, softcap, logits.tensor)
        self.logits = logits

    def _tile(self, rows: slice, columns: slice) -> Tensor:
        return self.logits.read(rows, columns)

    def part(self, places: Places) -> Teacher:
        teacher = copy.copy(self)
        teacher.logits = self.logits.part(places)
        return teacher


class FusedTeacher(Teacher):
    """It keeps the tile that it made last, so a chunk's forward and backward share one GEMM."""

    def __init__(self, hidden: TokenRows, labels: Tensor, linear: Linear, softcap: float | None) -> None:
        super().__init__(linear.logit_dtype, softcap, hidden.tensor, *linear.parameters)
        self.hidden = hidden
        self.labels = labels
        self.linear = linear
        self._memory: Tensor | None = None
        self._rows = self._columns = slice(0, 0)

    def _tile(self, rows: slice, columns: slice) -> Tensor:
        height = rows.stop - rows.start
        width = columns.stop - columns.start
        if self._memory is not None and columns == self._columns and _contains(self._rows, rows):
            return self._memory[rows.start - self._rows.start :][:height, :width]
        if self._memory is None or len(self._memory) < height or self._memory.shape[1] < width:
            self._memory = None  # the old goes before the new comes
            self._memory = self.linear.new_storage(height, width)
        self._rows = rows
        self._columns = columns
        # A NaN in a masked row could reach the row before it, in a CPU's bf16 GEMM.
        hidden = self.hidden.read(rows).masked_fill(self.labels[rows, None] < 0, 0)
        return self.linear.logits(hidden.to(self.linear.dtype), self._memory, columns)

    def part(self, places: Places) -> Teacher:
        self.release()  # the part makes tiles of its own
        teacher = copy.copy(self)
        teacher.hidden = self.hidden.part(places)
        teacher.labels = self.labels[places]
        return teacher

    def release(self) -> None:
        self._memory = None


def _contains(outer: slice, inner: slice) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop
