"""Makes a recipe's record and a config into NeMo's ``llm.pretrain``: the data, the loss, the trainer and the rest."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

import fiddle as fdl
import nemo_run as run
import torch
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler, MegatronOptimizerModule

from nemo_distloss import nemo as our_nemo
from nemo_distloss.data import module as data_modules
from nemo_distloss.data.epochs import UNSET
from nemo_distloss.data.indexed import IndexedData
from nemo_distloss.nemo import DistLoss
from nemo_distloss.runs.build.start import start
from nemo_distloss.runs.callbacks.folder import RunFolder
from nemo_distloss.runs.callbacks.progress import Progress
from nemo_distloss.runs.callbacks.recall import Recall
from nemo_distloss.runs.callbacks.record import RunRecord
from nemo_distloss.runs.callbacks.reference import Reference
from nemo_distloss.runs.callbacks.resume import Resume
from nemo_distloss.runs.callbacks.saving import Checkpoints
from nemo_distloss.runs.callbacks.schedule import Stretch
from nemo_distloss.runs.callbacks.seeding import Seeding
from nemo_distloss.runs.callbacks.teacher import Teacher
from nemo_distloss.runs.config.data_arguments import beginning_of, data_arguments
from nemo_distloss.runs.config.layout import world_size
from nemo_distloss.runs.config.recipe import LossChoice, Recipe
from nemo_distloss.runs.config.schema import Config, Data
from nemo_distloss.runs.config.validate import indexed_prefix
from nemo_distloss.runs.store import files

_CALLBACKS = {"Recall": Recall, "Reference": Reference}


def data_module(recipe: Recipe, tokenizer: run.Config, arguments: dict[str, Any]) -> run.Config:
    kind = IndexedData if "paths" in arguments else getattr(data_modules, recipe.data)
    return run.Config(kind, tokenizer=tokenizer, **arguments)


def _loss(config: Config, choice: LossChoice) -> run.Config:
    if choice.reduction is None:
        loss = run.Config(type(choice.loss), **choice.arguments(config.loss))
    else:
        loss = run.Config(getattr(our_nemo, choice.reduction), val_drop_last=False, **choice.options(config.loss))
    return run.Config(DistLoss, loss, **choice.head_options(config.loss))


def teacher_callbacks(config: Config) -> list[run.Config]:
    """They must stand before ``DistLoss``, which reads the batches that they complete."""
    model = config.model
    return [] if model.teacher is None else [run.Config(Teacher, model.teacher, model.trust_checkpoint)]


def _strategy(config: Config) -> run.Config:
    parallel = config.parallel
    sharded = config.trainer.distributed_optimizer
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


def optimizer(config: Config) -> run.Config:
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


def _validation_batches(data: Data) -> int | float:
    """Of Megatron's files. NeMo's module repeats the held-out data for a number of batches, and takes 1.0 for all."""
    if not (data.validation_fraction or data.validation_path):
        return 0
    if data.max_validation_samples is not None:
        return max(1, data.max_validation_samples // data.global_batch_size)
    if data.validation_path is None:
        raise ValueError("of Megatron's .bin files, only a data.validation_path can be scored whole")
    return 1.0


def trainer_with(config: Config, callbacks: list[run.Config]) -> run.Config:
    settings = config.trainer
    trainer = run.Config(
        nl.Trainer,
        accelerator="gpu",
        devices=world_size(config) // settings.nodes,
        num_nodes=settings.nodes,
        strategy=_strategy(config),
        max_steps=settings.max_steps or UNSET,
        val_check_interval=settings.checkpoint_interval,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        callbacks=callbacks,
    )
    if settings.precision == "bf16":
        trainer.plugins = run.Config(nl.MegatronMixedPrecision, "bf16-mixed", params_dtype=torch.bfloat16)
    if indexed_prefix(config.data.path):
        trainer.limit_val_batches = _validation_batches(config.data)
        trainer.limit_test_batches = 0
    return trainer


def _folder(config: Config, run_id: str) -> run.Config:
    trainer = config.trainer
    checkpoints = run.Config(
        Checkpoints,
        keep=trainer.keep_checkpoints,
        monitor=None,
        save_top_k=0,
        filename="{step}",
        every_n_train_steps=trainer.checkpoint_interval,
        save_optim_on_train_end=True,
    )
    folder = run.Config(RunFolder, explicit_log_dir=config.out_dir, ckpt=checkpoints)
    if trainer.tensorboard:
        folder.tensorboard = run.Config(TensorBoardLogger, config.out_dir, "tensorboard", "", default_hp_metric=False)
    if trainer.wandb:
        project = "nemo-distloss" if trainer.wandb is True else trainer.wandb
        name = Path(config.out_dir).resolve().name
        settings = dataclasses.asdict(config)
        folder.wandb = run.Config(WandbLogger, name, config.out_dir, id=run_id, project=project, config=settings)
    if trainer.tensorboard or trainer.wandb:
        folder.update_logger_directory = False  # which would also give each start a W&B run of its own
    return folder


def assemble(config: Config) -> run.Partial:
    recipe = config.definition
    first = start(config, recipe)
    record = files.started_run(Path(config.out_dir)) or {}
    beginning = beginning_of(record)
    seeding = run.Config(Seeding, config.trainer.seed, first.hub_source)
    resume = run.Config(
        Resume, resume_if_exists=True, resume_ignore_no_checkpoint=True, trusted=config.model.trust_checkpoint
    )
    if first.checkpoint and (config.model.lora or first.lora_scale or recipe.scores):
        fdl.assign(seeding, checkpoint=str(first.checkpoint), lora_scale=first.lora_scale)
        resume.source = str(first.checkpoint)
    elif first.checkpoint:
        resume.restore_config = run.Config(nl.RestoreConfig, path=str(first.checkpoint), load_artifacts=False)
    notes: dict[str, Any] = {
        "id": record.get("id") or uuid.uuid4().hex,
        "keep_checkpoints": config.trainer.keep_checkpoints,
    }
    notes["fills_epochs"] = record["fills_epochs"] if record else config.trainer.epochs is not None
    if first.checkpoint and (not record or record["source_checkpoint"]):
        notes["source_checkpoint"] = record.get("source_checkpoint", str(first.checkpoint))
    callbacks = [
        *teacher_callbacks(config),
        _loss(config, recipe.losses[config.loss.name]),
        run.Config(
            RunRecord,
            config.recipe,
            config.model.source,
            config.model.family,
            **beginning,
            notes=notes,
        ),
        seeding,
        run.Config(Stretch),
        *(run.Config(_CALLBACKS[name]) for name in recipe.callbacks),
        run.Config(Progress),
    ]
    embedder = getattr(first.model.config, "embedder", None)
    arguments = data_arguments(config, recipe, beginning | {"fills_epochs": notes["fills_epochs"]}, embedder)
    return run.Partial(
        llm.pretrain,
        model=first.model,
        data=data_module(recipe, first.tokenizer, arguments),
        trainer=trainer_with(config, callbacks),
        optim=optimizer(config),
        log=_folder(config, notes["id"]),
        resume=resume,
    )
