"""Our losses as ``MegatronLossReduction``s. NeMo's own arguments keep their order and defaults."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import fiddle as fdl
import torch
from megatron.core.transformer import TransformerConfig
from nemo.lightning import io, megatron_parallel
from torch import Tensor, nn

from nemo_distloss._checks import check_choice
from nemo_distloss._console import warn
from nemo_distloss._storable import storable
from nemo_distloss.losses import (
    BertLoss,
    DistillationLoss,
    Loss,
    MaskedTokenLoss,
    PolicyLoss,
    PreferenceLoss,
    RankingLoss,
    RewardLoss,
)
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.megatron.stacks.instances import kept_on
from nemo_distloss.megatron.step.context import StepContext
from nemo_distloss.megatron.step.objective import Objective
from nemo_distloss.megatron.step.scaling import Report
from nemo_distloss.nemo.signatures import with_options_of
from nemo_distloss.vocab.head import Head


class _Objective(Objective):
    model_gets_mask = False


class Reduction(megatron_parallel.MegatronLossReduction, io.IOMixin):
    """What all of ours share. Never make one itself: ``IOMixin`` would then record the wrong arguments for the rest."""

    def __init__(self, loss: Loss, validation_step: bool, val_drop_last: bool) -> None:
        super().__init__()
        if isinstance(loss, DistillationLoss) and not isinstance(loss.teacher_weight, str | os.PathLike | None):
            raise TypeError(
                "under NeMo, teacher_weight must be the path of a file that torch.save wrote, "
                f"got a {type(loss.teacher_weight).__name__.lower()}. "
                "Every checkpoint stores the loss's arguments, and NeMo cannot store a tensor among them."
            )
        self.objective = _Objective(loss)
        self.validation_step = validation_step
        self.val_drop_last = val_drop_last
        self.totals: Report = {}  # of the step that was reduced last
        self._config: TransformerConfig | None = None
        self._in_step: tuple[StepContext, int, Sequence[Head]] | None = None

    def setup(self, batch: Batch, forward_module: nn.Module | None = None) -> None:
        super().setup(batch)
        self._config = getattr(forward_module, "config", None)
        if forward_module is not None:  # which may make a new reduction for each micro-batch
            self.objective.equal_counts = kept_on(forward_module, "equal_counts", lambda: self.objective.equal_counts)

    def run_in_step(self, context: StepContext, index: int, mtp_heads: Sequence[Head], output: Any) -> Any:
        """NeMo fixes the signature of ``forward``, so the reduction holds the further arguments during the call."""
        self._in_step = context, index, mtp_heads
        try:
            return self(output)
        finally:
            self._in_step = None

    def _loss_inputs(self, batch: Batch, forward_out: Any) -> tuple[Batch, Any]:
        """The batch and the output as the ``Loss`` takes them."""
        return batch, forward_out

    def forward(self, batch: Batch, forward_out: Any) -> tuple[Any, ...]:
        """A subclass that overrides this may rescale the loss, so its head gets no hints."""
        batch, output = self._loss_inputs(batch, forward_out)
        if self._in_step is None:
            return self.objective.loss_func(batch, output, self._config)
        context, index, mtp_heads = self._in_step
        return self.objective.micro_batch_loss(context, index, batch, output, mtp_heads)

    def reduce(self, losses_reduced_per_micro_batch: Sequence[Report]) -> Tensor:
        """The step's exact loss over all DP and CP ranks. It is only reported."""
        if not losses_reduced_per_micro_batch:
            return torch.zeros((), device=torch.cuda.current_device() if torch.cuda.is_available() else "cpu")
        self.totals = self.objective.reduce(losses_reduced_per_micro_batch)
        return self.objective.value(self.totals).float()

    def for_validation(self) -> "Reduction":
        twin = copy.deepcopy(self)
        twin.validation_step = True
        return twin


def as_config(loss: Loss, kind: type[fdl.Config] = fdl.Config) -> fdl.Config:
    """The call that made it."""
    return kind(type(loss), *loss._made_with[0], **loss._made_with[1])


class StoresALoss:
    """For a class with a ``loss`` argument: a checkpoint's context gets a user's ``Loss`` as the call that made it.

    NeMo would otherwise pickle it, and then refuse to load it. The defaults are recorded too, because NeMo
    takes a callback with exactly one recorded argument for the path of a pickle.
    """

    def io_init(self, **arguments: Any) -> fdl.Config:
        arguments |= arguments.pop("options", {})
        if isinstance(loss := arguments.get("loss"), Loss):
            arguments["loss"] = as_config(loss)
        _, *parameters = inspect.signature(type(self).__init__).parameters.values()
        defaults = {
            parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
        }
        return fdl.Config(type(self), **defaults | arguments)


@storable
class LossReduction(StoresALoss, Reduction):
    """Any ``Loss`` as a ``MegatronLossReduction``. ``DistLoss`` wraps a bare one in this by itself."""

    def __init__(self, loss: Loss, validation_step: bool = False, val_drop_last: bool = False) -> None:
        super().__init__(loss, validation_step, val_drop_last)


@storable
class MaskedTokenLossReduction(Reduction):
    """The language-model loss; the keyword arguments are those of ``losses.MaskedTokenLoss``.

    With ``val_drop_last=False``, ``DistLoss`` completes the last validation batch instead of dropping it.
    """

    @with_options_of(MaskedTokenLoss)
    def __init__(self, validation_step: bool = False, val_drop_last: bool = True, **options: Any) -> None:
        super().__init__(MaskedTokenLoss(**options), validation_step, val_drop_last)

    def _loss_inputs(self, batch: Batch, forward_out: Any) -> tuple[Batch, Any]:
        if isinstance(forward_out, tuple):  # some of NeMo's models return the mask to use
            batch = MicroBatch.of(batch).updated({"loss_mask": forward_out[1]})
            forward_out = forward_out[0]
        return batch, forward_out


@storable
class BERTLossReduction(Reduction):
    """The masked-token loss plus the sentence-order loss; see ``losses.BertLoss``."""

    def __init__(self, validation_step: bool = False, val_drop_last: bool = True, add_sop_loss: bool = True) -> None:
        super().__init__(BertLoss(add_sop_loss), validation_step, val_drop_last)
        self.add_sop_loss = add_sop_loss

    def _loss_inputs(self, batch: Batch, forward_out: Any) -> tuple[Batch, Any]:
        if isinstance(forward_out, Mapping) and forward_out.get("loss_mask") is not None:
            batch = MicroBatch.of(batch).updated({"loss_mask": forward_out["loss_mask"]})
        return batch, forward_out


@storable
class DPOLossReduction(Reduction):
    """The DPO family; the keyword arguments and the batch are those of ``losses.PreferenceLoss``."""

    @with_options_of(PreferenceLoss)
    def __init__(self, validation_step: bool = False, val_drop_last: bool = True, **options: Any) -> None:
        super().__init__(PreferenceLoss(**options), validation_step, val_drop_last)


@storable
class RewardLossReduction(Reduction):
    """A reward model's loss; the keyword arguments and the batch are those of ``losses.RewardLoss``."""

    @with_options_of(RewardLoss)
    def __init__(self, validation_step: bool = False, val_drop_last: bool = True, **options: Any) -> None:
        super().__init__(RewardLoss(**options), validation_step, val_drop_last)


@storable
class PolicyLossReduction(Reduction):
    """PPO, GRPO and their kin; the keyword arguments and the batch are those of ``losses.PolicyLoss``."""

    @with_options_of(PolicyLoss)
    def __init__(self, validation_step: bool = False, val_drop_last: bool = True, **options: Any) -> None:
        super().__init__(PolicyLoss(**options), validation_step, val_drop_last)


@storable
class DistillationLossReduction(Reduction):
    """Distillation; the keyword arguments and the batch are those of ``losses.DistillationLoss``."""

    @with_options_of(DistillationLoss)
    def __init__(self, validation_step: bool = False, val_drop_last: bool = True, **options: Any) -> None:
        super().__init__(DistillationLoss(**options), validation_step, val_drop_last)


class _RankingReduction(Reduction):
    def __init__(self, loss: RankingLoss, validation_step: bool, val_drop_last: bool) -> None:
        super().__init__(loss, validation_step, val_drop_last)
        self.num_hard_negatives = loss.num_hard_negatives
        self.scale = loss.scale
        self._pooled_whole = False

    def setup(self, batch: Batch, forward_module: nn.Module | None = None) -> None:
        super().setup(batch, forward_module)
        self._pooled_whole = getattr(forward_module, "pools_whole_sequences", False)

    def _loss_inputs(self, batch: Batch, forward_out: Tensor) -> tuple[Batch, Any]:
        batch = MicroBatch.of(batch or {})
        if batch.groups.cp is not None and not self._pooled_whole:
            raise ValueError(
                "with context parallelism, a ranking loss needs embeddings pooled over the whole sequence, and "
                "this model pools one rank's slice. Use CP 1, or the model of the distloss_embedding recipe."
            )
        if batch.get("input_ids") is None:  # on a later pipeline stage; only their number matters
            batch = batch.updated({"input_ids": forward_out})
        return batch, forward_out


@storable
class HardNegativeRankingLoss(_RankingReduction):
    """Each query against its own positive and its own negatives; see ``losses.RankingLoss``."""

    @with_options_of(RankingLoss, "in_batch", "gather", "clamp_scores", "pool")
    def __init__(
        self,
        validation_step: bool = False,
        val_drop_last: bool = True,
        num_hard_negatives: int = 1,
        scale: float = 50,
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        loss = RankingLoss(num_hard_negatives, scale, label_smoothing, in_batch=False, **options)
        super().__init__(loss, validation_step, val_drop_last)


@storable
class BERTInBatchExclusiveHardNegativesRankingLoss(_RankingReduction):
    """Each query against every positive of the batch and its own negatives; see ``losses.RankingLoss``.

    With ``global_in_batch_negatives``, in training, positives are pooled over the data-parallel group.
    With ``pool="step"`` they are those of the whole global batch, in validation too.
    Either ``backprop_type`` gives the gradient of the single-process loss.
    """

    @with_options_of(RankingLoss, "in_batch", "gather")
    def __init__(
        self,
        validation_step: bool = False,
        val_drop_last: bool = True,
        num_hard_negatives: int = 1,
        scale: float = 20,
        label_smoothing: float = 0.0,
        global_in_batch_negatives: bool = False,
        backprop_type: str = "local",
        **options: Any,
    ) -> None:
        check_choice("backprop_type", backprop_type, ("local", "global"))
        gather = global_in_batch_negatives and not validation_step
        loss = RankingLoss(num_hard_negatives, scale, label_smoothing, in_batch=True, gather=gather, **options)
        super().__init__(loss, validation_step, val_drop_last)
        self.global_in_batch_negatives = global_in_batch_negatives
        self.backprop_type = backprop_type
        self._differs_from_nemo = gather and backprop_type == "local"

    def _loss_inputs(self, batch: Batch, forward_out: Tensor) -> tuple[Batch, Any]:
        if self._differs_from_nemo and MicroBatch.of(batch or {}).groups.dp is not None:
            self._differs_from_nemo = False
            warn("backprop_type='local' gives the true gradient here, where NeMo's gives 1/DP of it.")
        return super()._loss_inputs(batch, forward_out)

    def for_validation(self) -> Reduction:
        twin = super().for_validation()
        twin.objective = _Objective(dataclasses.replace(self.objective.loss, gather=False))  # type: ignore[type-var]
        twin._differs_from_nemo = False
        return twin
