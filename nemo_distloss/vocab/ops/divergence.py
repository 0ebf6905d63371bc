"""The divergence of each row's softmax from a teacher's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_distloss._checks import check_choice, check_number, check_positive
from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import DIVERGENCES, MAX, SUM_EXP, PairSpec
from nemo_distloss.vocab.ops.row_op import Fields, RowOp
from nemo_distloss.vocab.ops.rows import Places
from nemo_distloss.vocab.ops.teacher import Teacher
from nemo_distloss.vocab.softmax import Softmax


@dataclass(frozen=True)
class Divergence:
    kind: str = "forward_kl"
    beta: float = 0.5
    temperature: float = 1.0

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, DIVERGENCES)
        check_positive("temperature", self.temperature)
        check_number("beta", self.beta)
        if self.kind != "jsd" and self.beta != Divergence.beta:
            raise ValueError(f"kind={self.kind!r} has no beta, got beta={self.beta}")
        if not 0 < self.beta < 1:
            raise ValueError(f"beta must be in (0, 1), got {self.beta}; the two KLs are kinds of their own")

    @property
    def weights(self) -> tuple[float, float]:
        """Of the kernel's two sums."""
        return {"forward_kl": (1.0, 0.0), "reverse_kl": (0.0, 1.0), "jsd": (self.beta, 1 - self.beta)}[self.kind]


class FromTeacher(RowOp):
    """Forward takes one all-gather of both models' statistics, and one all-reduce of two numbers a row."""

    num_fixed = 5

    def __init__(self, softmax: Softmax, labels: Tensor, divergence: Divergence, teacher: Teacher) -> None:
        super().__init__(softmax, labels)
        self.divergence = divergence
        self.weights = divergence.weights
        self.teacher = teacher
        self.teacher_bytes = teacher.dtype.itemsize
        spec = softmax.spec
        self.spec = PairSpec(divergence.kind, divergence.beta, spec.scale, spec.softcap, teacher.softcap)

    def forward(self, logits: Tensor, rows: slice) -> tuple[Tensor, Fields]:
        labels = self.labels[rows]
        spec = self.softmax.spec
        teacher = self.teacher.tile(rows, slice(0, spec.valid))
        if logits.dtype == torch.float64:  # otherwise the teacher's statistics would be rounded to fp32
            teacher = teacher.double()
        of_teacher = ops.row_stats(teacher, labels, *spec._replace(softcap=self.teacher.softcap))
        of_student = ops.row_stats(logits, labels, *spec)
        stats = torch.cat([of_student, of_teacher.to(of_student.dtype)])
        stats, _ = self.softmax.finish(stats, labels.repeat(2))  # the widths are known to fit by now
        normalizers = torch.stack([stats[:, MAX], stats[:, SUM_EXP].log()], dim=1)
        normalizers = torch.cat(normalizers.tensor_split(2), dim=1)
        sums = ops.divergence_sums(logits, teacher, labels, normalizers, *self.spec)
        sums = all_reduce(sums, self.softmax.shard.group)
        divergences = self.weights[0] * sums[:, 0] + self.weights[1] * sums[:, 1]
        return torch.cat([normalizers, sums[:, 1:]], dim=1), (divergences,)

    def factors(self, saved: Tensor, rows: slice, grads: Sequence[Tensor | None]) -> Tensor:
        grad = saved.new_zeros(len(saved)) if grads[0] is None else grads[0].masked_fill(self.labels[rows] < 0, 0)
        weight = self.spec.scale * (self.weights[1] or 1)
        return torch.cat([saved, grad[:, None] * weight], dim=1)

    def write_grad(self, tile: Tensor, rows: slice, columns: slice, factors: Tensor) -> None:
        ops.divergence_grad_(tile, self.teacher.tile(rows, columns), self.labels[rows], factors, *self.spec)

    def part(self, places: Places) -> RowOp:
        return FromTeacher(self.softmax, self.labels[places], self.divergence, self.teacher.part(places))

    def grad_bounds(self, factors: Tensor) -> Tensor:
        """The negative terms of a KL add up to less than 1, so no term is further than this from the sum."""
        mean, weight = factors[:, 4:].abs().unbind(1)
        return weight * (1 + 2 * mean)

    def release(self) -> None:
        self.teacher.release()
