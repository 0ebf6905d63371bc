"""Divergences between a student's and a teacher's prediction, over a vocabulary that may be split across ranks."""

from torch import Tensor

from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.logits import Logits
from nemo_distloss.vocab.head.plan import HeadOptions, Schedule


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
    kind: str = "forward_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    vocab: Vocab | None = None,
) -> Tensor:
    """How far the student's softmax ``q`` is from the teacher's ``p``, which gets no gradient.

    Under TP it costs one all-gather of the widths, and for each chunk of rows one all-gather and one all-reduce
    of a few numbers a row. Backward needs no collective.

    Args:
        logits: The student's ``[..., columns on this rank]``.
        teacher_logits: Likewise, in any float dtype, with or without the student's padding.
        kind: ``"forward_kl"`` is ``KL(p || q)``, and ``"reverse_kl"`` is ``KL(q || p)``. ``"jsd"`` is
            ``beta * KL(p || m) + (1 - beta) * KL(q || m)``, with ``m = beta * p + (1 - beta) * q``.
        temperature: Divides both models' logits. The result is not multiplied by its square.
        mask: ``[...]``, true for the unmasked tokens.
        reduction: ``"none"``, ``"sum"``, or the ``"mean"`` over the unmasked tokens.
        vocab: As in ``cross_entropy``.
    """
    return Head(Logits(logits, vocab)).divergence(
        teacher_logits, kind=kind, beta=beta, temperature=temperature, mask=mask, reduction=reduction
    )


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    kind: str = "forward_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    vocab: Vocab | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    sequence_parallel: bool = False,
    schedule: Schedule = "auto",
    chunk_size: int | None = None,
    skip_ignored: bool = True,
) -> Tensor:
    """``divergence`` through the fused head, which ``linear_cross_entropy`` describes.

    The teacher's tensors are split as the student's are, and may have another hidden size and dtype. A sum or a mean
    takes four GEMMs, and a chunk of each model's logits.
    """
    options = HeadOptions(schedule, chunk_size, skip_ignored)
    head = Head(FusedLogits(hidden, weight, bias, vocab, options, sequence_parallel=sequence_parallel))
    teacher = Head(
        FusedLogits(
            teacher_hidden,
            teacher_weight,
            teacher_bias,
            Vocab(None, head.shard.group),
            options,
            sequence_parallel=sequence_parallel,
            name_prefix="teacher_",
        )
    )
    return head.divergence(teacher, kind=kind, beta=beta, temperature=temperature, mask=mask, reduction=reduction)
