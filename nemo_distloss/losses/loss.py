"""What every adapter takes: a loss written as sums and counts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from nemo_distloss._checks import check_range
from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.distributed.groups import Groups, resolve, size_of
from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import Batch, Field


class HeadUse(NamedTuple):
    """What a loss declares about how ``terms`` uses the head, which lets the fused head take its fast path.

    The head checks each promise where it relies on one. ``forward_backward(max_tokens=...)`` cannot check them for
    tokens that it never runs, so ``terms`` must read neither hidden states nor labels where ``weights`` is 0.

    Attributes:
        term: The term whose value is the head's sum over tokens, unchanged. The step then knows its gradient scale
            before forward, and the head adds to ``main_grad`` a chunk at a time, with no fp32 copy of that gradient.
        weights: A function of the batch that is 0 only at tokens which ``terms`` masks. The step counts the other
            tokens beforehand, so the head needs no host sync. The default is ``loss_mask``, with 0 at labels of -100.
        trained: A function of the loss and the batch that is false only at tokens whose loss and gradient are 0,
            whatever the model gives, as at an advantage of 0. It may return ``None`` for all the unmasked tokens. The
            step counts them for ``Head.trained_at``, and a sequence without any need not run.
        masks_fields: ``terms`` reads its per-token fields only where ``weights`` is not 0. Otherwise ``max_tokens``
            keeps every token at which one of them has a value.
    """

    term: str | None = None
    weights: Callable[[Batch], Tensor] = token_weights
    trained: Callable[[Any, Batch], Tensor | None] | None = None
    masks_fields: bool = False


class Loss(ABC):
    """A formula written as sums and counts, which the adapter divides once for the whole step.

    Both methods see one micro-batch, and under context parallelism this rank's slice of it. The adapter
    adds each term's sums and counts over the step's micro-batches and its DP and CP ranks, and trains on::

        sum(weight(term) * sum / count for each term)

    A loss that needs more than its own slice talks to other ranks itself: ``sequence_sums`` does over CP, and
    in-batch negatives do over DP.
    """

    batch_keys: ClassVar[tuple[str, ...]] = ("labels", "loss_mask")
    """The keys of the batch that the loss reads and that have a layout already."""
    batch_fields: ClassVar[Mapping[str, Field]] = {}
    """Further keys, each with its layout. A tensor without one cannot be read once its batch is sliced or packed."""
    head_use: ClassVar[HeadUse | None] = None
    """How ``terms`` uses the head. A subclass that overrides ``terms`` does not inherit this, and declares its own."""
    sequences_per_example: ClassVar[int] = 1
    """So many consecutive sequences make one example, as two make a pair. They stay together if a step is cut anew."""
    maxima: ClassVar[tuple[str, ...]] = ()
    """Terms that are reported as the step's largest value, and not as a mean. ``terms`` gives the micro-batch's."""
    minima: ClassVar[tuple[str, ...]] = ()
    """Terms that are reported as the step's smallest value."""
    mtp_weight: float | None = None
    """The weight of the cross-entropy of the MTP layers. ``None`` is the model's ``mtp_loss_scaling_factor``."""

    token_term: str | None = None  # the term, if any, whose count is the number of unmasked tokens, as Megatron's is
    _made_with: tuple[tuple[Any, ...], dict[str, Any]]  # for a checkpoint to make it again

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        loss = super().__new__(cls)
        object.__setattr__(loss, "_made_with", (args, kwargs))  # a subclass may be frozen
        return loss

    @abstractmethod
    def counts(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """How many items each term has in this batch. It runs before the model does."""

    @abstractmethod
    def terms(self, batch: Batch, output: Any) -> Mapping[str, Tensor]:
        """Each term's sum over those items.

        From a language model, ``output`` is a ``Head``, which is fused where the model allows it.
        """

    def weight(self, term: str) -> float:
        """What a term's mean is multiplied by. A term of weight 0 is only reported."""
        return float(term not in (*self.maxima, *self.minima))

    def report(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """What to log, given every term's mean."""
        return means


def declared_head_use(loss: Loss) -> HeadUse | None:
    """A declaration holds for the ``terms`` that its class has, and not for one that overrides it."""
    nearest = next(vars(each) for each in (loss, *type(loss).__mro__) if vars(each).keys() & {"head_use", "terms"})
    return nearest.get("head_use")


def check_mtp_weight(loss: Loss) -> None:
    if loss.mtp_weight is not None:
        check_range("mtp_weight", loss.mtp_weight, 0)


@runtime_checkable
class LooksAhead(Protocol):
    """A ``Loss`` that must see the whole step's output before it gives any micro-batch's terms.

    Both passes see the same dropout. An instance that needs no first pass has a false ``looks_ahead``.
    """

    def look_ahead(self, batch: Batch, output: Any) -> Any:
        """What to keep of one micro-batch's output, in a pass without gradients."""

    def add_to_batches(self, seen: Sequence[Any], groups: Groups) -> Sequence[Batch]:
        """From all that this rank kept, the keys that ``terms`` is to find in each of its micro-batches."""


def looks_ahead(loss: Loss) -> bool:
    return isinstance(loss, LooksAhead) and getattr(loss, "looks_ahead", True)


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    """The mean over DP ranks of each scalar in ``losses``, without a gradient.

    For logging only: where ranks hold different numbers of items, this is a mean of means.
    """
    group = resolve("auto", "dp")
    return all_reduce(torch.stack([loss.detach().reshape(()) for loss in losses]), group) / size_of(group)
