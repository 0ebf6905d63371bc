"""What the training loops of Megatron-LM and Megatron-Bridge expect of a forward step, besides the loss."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.rerun_state_machine import get_rerun_state_machine

from nemo_distloss.distributed.groups import size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.sequences import packed_boundaries
from nemo_distloss.megatron.instances import of_megatrons_callers
from nemo_distloss.megatron.logs import StepLog, TrainingLog, ValidationLog
from nemo_distloss.megatron.objective import Objective, Report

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

    def check_loss(self, report: Report, objective: Objective) -> None:
        """Check one micro-batch's report, as the loop's settings ask."""

    def new_log(self, objective: Objective, trains: bool, micro_batches: int) -> StepLog:
        return StepLog()


class _StockLoop(Loop):
    """Both stacks check each micro-batch's loss, add up the reports, and log every key."""

    check_for_nan: bool
    checks: Any  # their RerunStateMachineConfig, or the flags that it is made from

    def check_loss(self, report: Report, objective: Objective) -> None:
        loss = torch.stack([weight * report[term][0] for term in report if (weight := objective.weight(term))]).sum()
        machine = get_rerun_state_machine()
        validate = partial(machine.validate_result, result=loss, tolerance=0.0)
        if self.check_for_nan:
            validate(rejection_func=torch.isnan, message="found NaN in local forward loss calculation", fatal=True)
            validate(rejection_func=torch.isinf, message="found Inf in local forward loss calculation", fatal=True)
        if self.checks.check_for_spiky_loss:
            threshold = getattr(self.checks, "spiky_loss_factor", 10.0)
            is_spike = partial(machine.is_unexpectedly_large, threshold=threshold, context="loss")
            validate(rejection_func=is_spike, message="Spiky loss", fatal=False)

    def new_log(self, objective: Objective, trains: bool, micro_batches: int) -> StepLog:
        if not trains:
            return ValidationLog(objective)
        # Neither loop shows this dict to a callback.
        console: dict[str, Any] = next(of_megatrons_callers("total_loss_dict"), {})
        return TrainingLog(objective, micro_batches, console)


class _MegatronLm(_StockLoop):
    def __init__(self, arguments: Any, run: Any) -> None:
        """Older releases have no config of the run, and only the flags."""
        self.checks = arguments if run is None else run.rerun_state_machine
        self.check_for_nan = (
            arguments.check_for_nan_in_loss_and_grad if run is None else self.checks.check_for_nan_in_loss
        )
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
            update(packed_boundaries(batch, padded=False))


class _Bridge(_StockLoop):
    def __init__(self, state: Any) -> None:
        self.state = state
        self.vocab_size = getattr(state.cfg.model, "vocab_size", None)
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
        accumulate(self.state, tokens, cu_seqlens=packed_boundaries(batch, padded=False), **sizes)


def running_loop(bridge_state: Any) -> Loop:
    """Bridge passes its state. Megatron-LM is told by who calls, because a program's own loop may use its flags too."""
    if bridge_state is not None:
        return _Bridge(bridge_state)
    callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name in ("train_step", "evaluate"))
    if not any(frame.f_globals.get("__name__") == _MEGATRON_LM for frame in callers):
        return Loop()
    variables = sys.modules["megatron.training.global_vars"]
    return _MegatronLm(variables.get_args(), getattr(variables, "_GLOBAL_RUN_CONFIG", None))  # whose getter asserts
