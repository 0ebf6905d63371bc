"""What the training loops of Megatron-LM and Megatron-Bridge expect of a forward step, besides the loss."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.rerun_state_machine import RerunState, get_rerun_state_machine

from nemo_distloss.distributed.groups import size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.sequences import cu_seqlens_of

_MEGATRON_LM = "megatron.training.training"


class Loop:
    """A program's own loop over Megatron-Core's schedules, which expects nothing."""

    vocab_size: int | None = None  # the real one, if the loop knows it and the model may not

    def read(self, data_iterator: Iterator[Batch]) -> Batch:
        """The next micro-batch, as the stack would give it to a GPT."""
        return next(data_iterator)

    def check_stage_without_data(self, core: LanguageModule) -> None:
        """A loop may know from its settings that a middle stage needs data. Otherwise the last stage finds out."""

    def count_work(self, batch: MicroBatch) -> None:
        """Tell the loop's FLOP count of a training micro-batch, once on each pipeline rank."""


class StockLoop(Loop):
    """Both stacks check each micro-batch's loss, add up the reports, and log every key."""

    check_for_nan: bool
    checks: Any  # their RerunStateMachineConfig, or the flags that it is made from
    log_interval: int

    def check_loss(self, loss: torch.Tensor) -> None:
        """Check one micro-batch's summed loss, as the loop's settings ask."""
        machine = get_rerun_state_machine()
        validate = partial(machine.validate_result, result=loss, tolerance=0.0)
        if self.check_for_nan:
            validate(rejection_func=torch.isnan, message="found NaN in local forward loss calculation", fatal=True)
            validate(rejection_func=torch.isinf, message="found Inf in local forward loss calculation", fatal=True)
        if self.checks.check_for_spiky_loss:
            threshold = getattr(self.checks, "spiky_loss_factor", 10.0)
            is_spike = partial(machine.is_unexpectedly_large, threshold=threshold, context="loss")
            validate(rejection_func=is_spike, message="Spiky loss", fatal=False)


class _MegatronLm(StockLoop):
    def __init__(self, arguments: Any, run: Any) -> None:
        """Older releases have no config of the run, and only the flags."""
        self.checks = arguments if run is None else run.rerun_state_machine
        self.check_for_nan = (
            arguments.check_for_nan_in_loss_and_grad if run is None else self.checks.check_for_nan_in_loss
        )
        self.log_interval = (arguments if run is None else run.logger).log_interval
        data: Any = getattr(run, "data", None)
        self.is_packed = data.has_cu_seqlens() if hasattr(data, "has_cu_seqlens") else getattr(arguments, "sft", False)
        stored_teacher = getattr(getattr(run, "offline_distillation", None), "student_load", None)
        if stored_teacher is not None or getattr(run, "distillation", None) is not None:
            raise ValueError("Megatron-LM's distillation is part of its own loss function, which ForwardStep replaces")

    def check_stage_without_data(self, core: LanguageModule) -> None:
        if self.is_packed:
            raise ValueError(
                "the data keeps documents apart, and this middle pipeline stage has none to tell it where they end. "
                "Build the datasets on the first TP rank of every stage: build_gpt_datasets takes built_on_rank."
            )

    def count_work(self, batch: MicroBatch) -> None:
        """The loop then adds the counts up over all ranks, so every stage must be known to have them."""
        update = getattr(sys.modules[_MEGATRON_LM], "update_seqlen_stats_from_cu_seqlens", None)
        if update is not None and (self.is_packed or batch.groups.pp is None):
            update(cu_seqlens_of(batch, padded=False))


class _Bridge(StockLoop):
    def __init__(self, state: Any) -> None:
        self.state = state
        self.vocab_size = getattr(state.cfg.model, "vocab_size", None)
        self.log_interval = state.cfg.logger.log_interval
        self.checks = state.cfg.rerun_state_machine
        self.check_for_nan = self.checks.check_for_nan_in_loss

    def read(self, data_iterator: Iterator[Batch]) -> Batch:
        batch = next(data_iterator)
        skips_mask = getattr(self.state.cfg.dataset, "skip_getting_attention_mask_from_dataset", True)
        return {**batch, "attention_mask": None} if skips_mask else batch

    def count_work(self, batch: MicroBatch) -> None:
        counting = sys.modules.get("megatron.bridge.training.utils.flop_utils")
        tokens = batch.get("labels") if batch.get("tokens") is None else batch["tokens"]
        if tokens is None or not hasattr(counting, "accumulate_flops_metadata"):  # older releases count by themselves
            return
        ranks = size_of(batch.groups.cp)
        accumulate = vars(counting)["accumulate_flops_metadata"]
        known = inspect.signature(accumulate).parameters
        sizes = {"config_seq_len": tokens.shape[1] * ranks, "context_parallel_size": ranks}
        sizes = {name: size for name, size in sizes.items() if name in known}
        accumulate(self.state, tokens, cu_seqlens=cu_seqlens_of(batch, padded=False), **sizes)


def _is_megatron_lm_stepping(variables: Any) -> bool:
    """Its flags do not tell, because a program's own loop may use them too."""
    if variables is None or variables._GLOBAL_TIMERS is None:
        return False
    is_training = get_rerun_state_machine().state != RerunState.NOT_RUNNING_YET
    return is_training or variables.get_timers()("evaluate", log_level=0)._started


def running_loop(bridge_state: Any) -> Loop:
    """The loop that is calling the forward step. Bridge passes its state, and Megatron-LM's is in its globals."""
    if bridge_state is not None:
        return _Bridge(bridge_state)
    variables: Any = sys.modules.get("megatron.training.global_vars")
    if not _is_megatron_lm_stepping(variables):
        return Loop()
    return _MegatronLm(variables.get_args(), getattr(variables, "_GLOBAL_RUN_CONFIG", None))  # whose getter asserts
