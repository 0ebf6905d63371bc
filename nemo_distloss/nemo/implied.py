"""Makes one of our reductions exact in a model that selects it by itself, in a trainer without ``DistLoss``.

NeMo first calls a reduction after a micro-batch has run, which is too late to count the step or to fuse the head. But a
reduction is a module, and torch says when one becomes an attribute of a model. The trainer then gets the callback.
"""

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.megatron_parallel import MegatronStep
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from nemo_distloss.distributed.groups import Groups
from nemo_distloss.nemo.callback import DistLoss, stage_of
from nemo_distloss.nemo.instances import call_as_each_trainer_starts
from nemo_distloss.nemo.reductions import Reduction


class _ImpliedDistLoss(DistLoss):
    """It may join a trainer that is running, and takes over only the stages whose reduction is ours."""

    _last_step: MegatronStep | None = None

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        """A model may make its reductions later."""

    def on_megatron_microbatches_start(self, step: MegatronStep) -> None:
        stage = stage_of(step)
        reduction = getattr(step.pipeline[-1], f"{stage}_loss_reduction", None)
        if not isinstance(reduction, Reduction) or step is self._last_step:
            return
        self._last_step = step  # NeMo lists the callback twice if it joins while the pipeline is being built
        if stage == "validation" and not reduction.val_drop_last:
            raise ValueError(
                "val_drop_last=False must change the data loader before it is built: add trainer.callbacks+=distloss, "
                "or DistLoss() to the trainer's callbacks"
            )
        self._reductions[stage] = reduction
        self.groups = Groups.find()
        super().on_megatron_microbatches_start(step)


def _add_callback(model: pl.LightningModule) -> None:
    trainer = model._trainer
    if not isinstance(trainer, nl.Trainer) or not isinstance(trainer.strategy, nl.MegatronStrategy):
        return
    if any(isinstance(callback, DistLoss) for callback in trainer.callbacks):
        return
    callback = _ImpliedDistLoss()
    trainer.callbacks = [callback, *trainer.callbacks]  # Lightning may be iterating over the old list
    if (pipeline := getattr(trainer.strategy, "megatron_parallel", None)) is not None:
        pipeline.callbacks.add(callback)


def _notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(child, Reduction) and isinstance(parent, pl.LightningModule):
        call_as_each_trainer_starts(parent, _add_callback)
        _add_callback(parent)


register_module_module_registration_hook(_notice)
