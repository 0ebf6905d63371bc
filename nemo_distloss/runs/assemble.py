"""What all recipes share: the trainer, the optimizer and the run's folder."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import nemo_run as run
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler, MegatronOptimizerModule

from nemo_distloss.nemo import DistLoss
from nemo_distloss.runs.folder import Resume, RunFolder, RunRecord
from nemo_distloss.runs.progress import Progress
from nemo_distloss.runs.schedule import Stretch
from nemo_distloss.runs.schema import HEAD_KEYS, Config, Data
from nemo_distloss.runs.seeding import Seeding
from nemo_distloss.runs.start import Start
from nemo_distloss.runs.validate import world_size


def data_module(kind: type, config: Config, tokenizer: Any, **options: Any) -> run.Config[Any]:
    values = dataclasses.asdict(config.data) | {"tokenizer": tokenizer}
    common = {field.name: values.pop(field.name) for field in dataclasses.fields(Data)}
    return run.Config(kind, **common, seed=config.trainer.seed, options=values | options)


def _strategy(config: Config) -> run.Config[Any]:
    parallel, sharded = config.parallel, config.trainer.distributed_optimizer
    dtype = torch.bfloat16 if config.trainer.precision == "bf16" else torch.float32
    ddp = run.Config(
        DistributedDataParallelConfig,
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=sharded,
        overlap_grad_reduce=sharded,
        overlap_param_gather=sharded,
    )
    return run.Config(
        nl.MegatronStrategy,
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vp if parallel.vp > 1 else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.expert_tp,
        sequence_parallel=parallel.sequence_parallel,
        pipeline_dtype=dtype,
        ddp=ddp,
        ckpt_async_save=False,  # a checkpoint is whole before the next step's metrics are written
        ckpt_optim_fully_reshardable=True,
        distrib_optim_fully_reshardable_mem_efficient=True,
    )


def _optimizer(config: Config) -> run.Config[Any]:
    trainer = config.trainer
    settings = run.Config(
        OptimizerConfig,
        lr=trainer.lr,
        weight_decay=trainer.weight_decay,
        adam_beta2=0.95,
        clip_grad=trainer.clip_grad,
        use_distributed_optimizer=trainer.distributed_optimizer,
    )
    min_lr = trainer.lr if trainer.min_lr is None else trainer.min_lr
    schedule = run.Config(CosineAnnealingScheduler, warmup_steps=trainer.warmup_steps, constant_steps=0, min_lr=min_lr)
    return run.Config(MegatronOptimizerModule, settings, schedule)


def assemble(
    config: Config, start: Start, data: Any, reduction: type, callbacks: Sequence[Any] = ()
) -> run.Partial[Any]:
    """``callbacks`` run once the first weights are in place."""
    options, settings = dataclasses.asdict(config.loss), config.trainer
    del options["name"]
    head = {key: options.pop(key) for key in HEAD_KEYS if key in options}
    loss = run.Config(DistLoss, run.Config(reduction, val_drop_last=False, **options), **head)
    seeding = run.Config(Seeding, settings.seed, start.hub_source)
    trainer = run.Config(
        nl.Trainer,
        accelerator="gpu",
        devices=world_size(config) // settings.nodes,
        num_nodes=settings.nodes,
        strategy=_strategy(config),
        max_steps=settings.max_steps,
        val_check_interval=settings.checkpoint_interval,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        callbacks=[
            loss,
            run.Config(RunRecord, config.recipe, config.model.source),
            seeding,
            run.Config(Stretch),
            *callbacks,
            run.Config(Progress),
        ],
    )
    if settings.precision == "bf16":
        trainer.plugins = run.Config(nl.MegatronMixedPrecision, "bf16-mixed", params_dtype=torch.bfloat16)
    checkpoint = run.Config(
        nl.ModelCheckpoint,
        monitor=None,
        save_top_k=0,
        filename="{step}",
        every_n_train_steps=settings.checkpoint_interval,
        save_optim_on_train_end=True,
    )
    restore = (
        run.Config(nl.RestoreConfig, path=str(start.checkpoint), load_artifacts=False) if start.checkpoint else None
    )
    recipe = run.Partial(
        llm.pretrain,
        model=start.model,
        data=data,
        trainer=trainer,
        optim=_optimizer(config),
        log=run.Config(RunFolder, explicit_log_dir=config.out_dir, ckpt=checkpoint),
        resume=run.Config(Resume, restore_config=restore, resume_if_exists=True, resume_ignore_no_checkpoint=True),
    )
    return recipe
