"""What ``nemo`` can name on its command line. Every ``nemo`` call imports this module.

Each recipe takes a Hydra file as ``config`` and space-separated ``overrides``, exactly as
``nemo-distloss train`` does, and returns a ``run.Partial`` of ``llm.pretrain``.
"""

import importlib
import shlex
from typing import Any, Optional

import nemo_distloss.nemo  # isort: skip  (first, so that a missing NeMo is explained)

import lightning.pytorch as pl
import nemo_run as run
import torch
from megatron.core.transformer.spec_utils import ModuleSpec
from nemo.collections import llm

from nemo_distloss.cpu.recipe import on_cpu
from nemo_distloss.models.specs import moe_layers
from nemo_distloss.recipes import bert, dpo, embedding, gpt
from nemo_distloss.runs.config import load
from nemo_distloss.runs.schema import Config

_RECIPES = {"gpt": gpt, "moe": gpt, "bert": bert, "embedding": embedding, "dpo": dpo}


def build(config: Config) -> run.Partial[Any]:
    recipe = _RECIPES[config.recipe].recipe(config)
    accelerator = config.trainer.accelerator
    if accelerator == "gpu" or (accelerator == "auto" and torch.cuda.is_available()):
        return recipe
    if config.trainer.distributed_optimizer:
        raise ValueError(
            "without a GPU the distributed optimizer cannot be saved: set trainer.distributed_optimizer=false"
        )
    return on_cpu(recipe)


def _recipe(name: str, config: str | None, overrides: str) -> run.Partial[Any]:
    return build(load([*shlex.split(overrides), f"recipe={name}"], config))


@run.cli.factory(target=llm.pretrain)
def distloss_gpt(config: Optional[str] = None, overrides: str = "") -> run.Partial:
    """Pretrain a GPT."""
    return _recipe("gpt", config, overrides)


@run.cli.factory(target=llm.pretrain)
def distloss_moe(config: Optional[str] = None, overrides: str = "") -> run.Partial:
    """Pretrain a GPT with mixture-of-experts layers."""
    return _recipe("moe", config, overrides)


@run.cli.factory(target=llm.pretrain)
def distloss_bert(config: Optional[str] = None, overrides: str = "") -> run.Partial:
    """Pretrain a BERT on masked tokens and sentence order."""
    return _recipe("bert", config, overrides)


@run.cli.factory(target=llm.pretrain)
def distloss_embedding(config: Optional[str] = None, overrides: str = "") -> run.Partial:
    """Train text embeddings on a ranking loss."""
    return _recipe("embedding", config, overrides)


@run.cli.factory(target=llm.pretrain)
def distloss_dpo(config: Optional[str] = None, overrides: str = "") -> run.Partial:
    """Align a GPT on preference pairs."""
    return _recipe("dpo", config, overrides)


@run.cli.factory
def distloss(
    fused_head: Optional[bool] = None,
    vocab_size: Optional[int] = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    val_drop_last: Optional[bool] = None,
    schedule: str = "auto",
    chunk_size: Optional[int] = None,
    skip_ignored: bool = True,
) -> run.Config[pl.Callback]:
    """The ``DistLoss`` callback: ``'trainer.callbacks+=[distloss]'``. ``fused_head=None`` means ``"auto"``."""
    loss = None
    if label_smoothing or z_loss:
        loss = run.Config(nemo_distloss.MaskedTokenLossReduction, label_smoothing=label_smoothing, z_loss=z_loss)
    return run.Config(
        nemo_distloss.DistLoss,
        loss,
        "auto" if fused_head is None else fused_head,
        vocab_size,
        val_drop_last=val_drop_last,
        schedule=schedule,
        chunk_size=chunk_size,
        skip_ignored=skip_ignored,
    )


@run.cli.factory(target=ModuleSpec)
def distloss_moe_layers(balance_over_dp: bool = False) -> run.Partial:
    """Our MoE layer in one of NeMo's models: ``model.config.transformer_layer_spec=distloss_moe_layers``."""
    return run.Partial(moe_layers, balance_over_dp=balance_over_dp)


def _stock(name: str, task: str) -> run.Partial[Any]:
    try:
        factory = getattr(importlib.import_module(f"nemo.collections.llm.recipes.{name}"), f"{task}_recipe")
    except (ModuleNotFoundError, AttributeError):
        raise ValueError(f"NeMo has no {task} recipe named {name!r}") from None
    recipe = on_cpu(factory())
    recipe.trainer.devices = recipe.trainer.num_nodes = 1
    strategy = recipe.trainer.strategy
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model"):
        setattr(strategy, f"{kind}_parallel_size", 1)
    strategy.virtual_pipeline_model_parallel_size, strategy.sequence_parallel = None, False
    return recipe


@run.cli.factory(target=llm.pretrain)
def distloss_cpu(recipe: str) -> run.Partial:
    """One of NeMo's own pretraining recipes, on one CPU rank."""
    return _stock(recipe, "pretrain")


@run.cli.factory(target=llm.finetune, name="distloss_cpu")
def distloss_cpu_finetune(recipe: str) -> run.Partial:
    """One of NeMo's own fine-tuning recipes, on one CPU rank."""
    return _stock(recipe, "finetune")
