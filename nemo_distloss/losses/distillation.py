"""Distillation (Hinton et al., 2015) as a ``Loss``."""

import os
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

from torch import Tensor, nn

from nemo_distloss._checks import check_choice, check_float, check_positive, check_range, check_shape
from nemo_distloss._storable import storable
from nemo_distloss.distributed.groups import rank_in, resolve, size_of
from nemo_distloss.losses.averaging import Average, token_weights
from nemo_distloss.losses.batch import Batch, Field, required
from nemo_distloss.losses.loss import HeadUse, Loss, check_mtp_weight
from nemo_distloss.losses.teacher_head import Resplit, checked_weight, last_stage, part_of_whole, read_weight, weight_of
from nemo_distloss.vocab.geometry import Shard, Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.plan import HeadOptions
from nemo_distloss.vocab.ops.divergence import Divergence

_TEACHERS = ("teacher_hidden", "teacher_logits", "teacher_ids")


def _is_last_stage() -> bool:
    """The other pipeline stages have no output layer, and never use the teacher's."""
    group = resolve("auto", "pp")
    return rank_in(group) == size_of(group) - 1


@storable
@dataclass(eq=False)
class DistillationLoss(Loss):
    """The average of ``divergence_weight * divergence + cross_entropy_weight * cross_entropy``, in one use of the head.

    Beside ``labels`` and ``loss_mask``, a batch has the teacher in one of three forms, each ``[rows, positions, ...]``:

    - ``teacher_hidden``, its final hidden states, which ``teacher_weight`` turns into logits a chunk at a time;
    - ``teacher_logits``;
    - ``teacher_ids`` and ``teacher_log_probs``, its most likely tokens at ``temperature``, with -1 for none. The
      loss is then the forward KL over those, and one more column that holds all the remaining probability.

    The loss reports the ``divergence``, and the labels' ``nll`` if it trains on them.

    Args:
        kind: As in ``divergence``. So are ``beta`` and ``temperature``. The cross-entropy is always at temperature 1.
        divergence_weight: For Hinton's scaling, make it the square of the temperature.
        average: As in ``PolicyLoss``. So is ``constant_length``.
        teacher_weight: The weight of the teacher's output layer, or the path of a file that ``torch.save`` wrote it to.
            Or the Megatron teacher itself, tied or not, which also says how it is split, padded and capped.
        teacher_softcap: The cap that this layer puts on its logits, as Gemma 2's does.
        teacher_is_split: ``teacher_weight`` or ``teacher_logits`` is this TP rank's part, and not the whole vocabulary.
            The size cannot tell, because another vocabulary may be as large as a part of this one.
        mtp_weight: The weight of the cross-entropy of a model's multi-token prediction on the labels.
    """

    kind: str = Divergence.kind
    _: KW_ONLY
    beta: float = Divergence.beta
    temperature: float = Divergence.temperature
    divergence_weight: float = 1.0
    cross_entropy_weight: float = 0.0
    average: str = "token"
    constant_length: float | None = None
    teacher_weight: Tensor | str | nn.Module | None = field(default=None, repr=False)
    teacher_softcap: float | None = None
    teacher_is_split: bool = False
    mtp_weight: float | None = 0.0

    batch_fields: ClassVar = {
        **dict.fromkeys(("teacher_hidden", "teacher_logits", "teacher_log_probs"), Field("token")),
        "teacher_ids": Field("token", padding=-1),
    }
    batch_keys = ("labels", "loss_mask", "cu_seqlens", *batch_fields)
    head_use = HeadUse("distillation_loss", masks_fields=True)

    def __post_init__(self) -> None:
        Divergence(self.kind, self.beta, self.temperature)
        self._average()
        check_mtp_weight(self)
        check_positive("divergence_weight", self.divergence_weight)
        check_range("cross_entropy_weight", self.cross_entropy_weight, 0)
        check_choice("teacher_is_split", self.teacher_is_split, (True, False))
        if self.teacher_softcap is not None:
            check_positive("teacher_softcap", self.teacher_softcap)
            if self.teacher_weight is None:
                raise ValueError("teacher_softcap has no effect without a teacher_weight")
        self._check_teacher_weight()
        self._loaded: Tensor | None = None  # this rank's part of a file
        self._resplits: dict[tuple[int, int, int], Resplit] = {}

    def _check_teacher_weight(self) -> None:
        weight = self.teacher_weight
        if isinstance(weight, Tensor):
            checked_weight(weight)
        elif isinstance(weight, str | os.PathLike):
            read_weight(weight)
        elif weight is not None:
            last_stage(weight)
        elif self.teacher_is_split and "teacher_weight" in self._made_with[1] and _is_last_stage():
            raise ValueError(
                "teacher_weight is None, as the output_layer.weight of a tied Megatron model is. "
                "Give the model itself, or leave teacher_weight out for a teacher's logits."
            )

    def _average(self) -> Average:
        return Average(self.average, self.constant_length)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = token_weights(batch)
        reported = ["divergence", *(["nll"] if self.cross_entropy_weight else [])]
        return {"distillation_loss": self._average().count(tokens, batch)} | dict.fromkeys(reported, tokens.sum())

    def _form(self, batch: Batch) -> str:
        """The key that the batch has the teacher under."""
        found = [key for key in _TEACHERS if batch.get(key) is not None]
        if len(found) != 1:
            present = sorted(key for key, value in batch.items() if value is not None)
            raise ValueError(f"the loss needs exactly one of {_TEACHERS} in the batch, which has {present}")
        if (found == ["teacher_hidden"]) != (self.teacher_weight is not None):
            given = "is None" if self.teacher_weight is None else "is given"
            raise ValueError(
                f"the loss's teacher_weight goes with the batch's teacher_hidden, but it {given}, "
                f"and the batch has {found[0]}"
            )
        return found[0]

    def _this_ranks_part(self, values: Tensor, dim: int, shard: Shard) -> Tensor:
        return self._resplit(values, dim, shard) if self.teacher_is_split else part_of_whole(values, dim, shard)

    def _resplit(self, values: Tensor, dim: int, shard: Shard, real_size: int | None = None) -> Tensor:
        sizes = values.shape[dim], shard.width, shard.size
        if sizes not in self._resplits:
            self._resplits[sizes] = Resplit(values.shape[dim], shard, real_size)
        return self._resplits[sizes](values, dim, shard)

    def _output_layer(self, student: Head) -> tuple[Tensor, float | None]:
        """The teacher's weight for this rank's columns, and its cap."""
        given = self.teacher_weight
        assert given is not None
        if isinstance(given, Tensor):
            return self._this_ranks_part(given, 0, student.shard).to(student.device), self.teacher_softcap
        if isinstance(given, str | os.PathLike):
            if self._loaded is None:
                self._loaded = self._this_ranks_part(read_weight(given), 0, student.shard).to(student.device, copy=True)
            return self._loaded, self.teacher_softcap
        stage = last_stage(given)
        weight = self._resplit(weight_of(stage), 0, student.shard, getattr(stage.config, "vocab_size", None))
        return weight, self.teacher_softcap or getattr(stage.config, "final_logit_softcapping", None) or None

    def _teacher(self, batch: Batch, student: Head) -> Head | tuple[Tensor, Tensor]:
        form = self._form(batch)
        values = batch[form]
        if form == "teacher_ids":
            if self.teacher_is_split:
                raise ValueError("teacher_is_split does not go with teacher_ids, which are ids of the whole vocabulary")
            return values, required(batch, "teacher_log_probs")
        check_float(form, values)
        check_shape(form, values, (*student.shape, *values.shape[-1:]), student.device)
        vocab = Vocab(None, student.shard.group)
        if form == "teacher_logits":
            return Head.from_logits(self._this_ranks_part(values, -1, student.shard), vocab=vocab)
        weight, softcap = self._output_layer(student)
        hidden = values.to(weight.dtype)
        return Head(FusedLogits(hidden, weight, None, vocab, HeadOptions(), softcap=softcap, name_prefix="teacher_"))

    def terms(self, batch: Batch, output: Head) -> dict[str, Tensor]:
        if not isinstance(output, Head):
            raise ValueError("distillation needs the student's logits: add the DistLoss callback")
        tokens = token_weights(batch)
        check_shape("loss_mask", tokens, output.shape, output.device)
        found = output.sum_divergence(
            self._teacher(batch, output),
            required(batch, "labels"),
            self._average().weights(tokens, batch),
            kind=self.kind,
            beta=self.beta,
            temperature=self.temperature,
            divergence_weight=self.divergence_weight,
            cross_entropy_weight=self.cross_entropy_weight,
        )
        terms = {"distillation_loss": found.loss, "divergence": (found.divergences * tokens).sum()}
        return terms if found.log_probs is None else terms | {"nll": -(found.log_probs * tokens).sum()}

    def weight(self, term: str) -> float:
        return float(term == "distillation_loss")
