"""What ``nemo`` can name on its command line. Every ``nemo`` call imports this module.

Each recipe takes a Hydra file as ``config`` and space-separated ``overrides``, exactly as
``nemo-distloss train`` does, and returns a ``run.Partial`` of ``llm.pretrain``. Those that take a source are also
offered to ``llm.finetune``.
"""

import importlib
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Optional

import nemo_distloss.nemo  # isort: skip  (first, so that a missing NeMo is explained)

import fiddle as fdl
import lightning.pytorch as pl
import nemo_run as run
import torch
from megatron.core.transformer.spec_utils import ModuleSpec
from nemo.collections import llm

from nemo_distloss.cpu.recipe import on_cpu
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.losses import BlendLoss, MaskedTokenLoss
from nemo_distloss.models.layers.specs import moe_layers
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.build.assemble import assemble
from nemo_distloss.runs.config.compose import load
from nemo_distloss.runs.config.schema import Config
from nemo_distloss.vocab.head.plan import HeadOptions


def for_this_machine(recipe: run.Partial, config: Config) -> run.Partial:
    accelerator = config.trainer.accelerator
    if accelerator == "gpu" or (accelerator == "auto" and torch.cuda.is_available()):
        return recipe
    if config.trainer.distributed_optimizer:
        raise ValueError(
            "without a GPU the distributed optimizer cannot be saved: set trainer.distributed_optimizer=false"
        )
    return on_cpu(recipe)


def build(config: Config) -> run.Partial:
    return for_this_machine(assemble(config), config)


def _factory(name: str, summary: str, task: Callable[..., object]) -> Callable[..., run.Partial]:
    def factory(config: Optional[str] = None, overrides: str = "") -> run.Partial:
        recipe = build(load(recipes(), [*shlex.split(overrides), f"recipe={name}"], config))
        if task is llm.finetune:
            fdl.update_callable(recipe, task)
            recipe.tokenizer = "data"
        return recipe

    factory.__name__ = factory.__qualname__ = f"distloss_{name}"
    factory.__doc__ = summary
    return run.cli.factory(target=task)(factory)


for _name, _recipe in recipes().items():
    globals()[f"distloss_{_name}"] = _factory(_name, _recipe.summary, llm.pretrain)
    if _recipe.takes_source:
        _factory(_name, _recipe.summary, llm.finetune)
if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., run.Partial]: ...


class _Addable(run.Config):
    """A callback that ``+=`` adds to a recipe's callbacks, even if they are ``None``, which takes no list."""

    def __radd__(self, callbacks: Optional[list[run.Config]]) -> list[run.Config]:
        return [*(callbacks or ()), run.Config(fdl.get_callable(self), **fdl.ordered_arguments(self))]


@run.cli.factory
def distloss(
    fused_head: Optional[bool] = None,
    vocab_size: Optional[int] = None,
    label_smoothing: float = MaskedTokenLoss.label_smoothing,
    z_loss: float = MaskedTokenLoss.z_loss,
    val_drop_last: Optional[bool] = None,
    schedule: str = HeadOptions.schedule,
    chunk_size: Optional[int] = HeadOptions.chunk_size,
    skip_ignored: bool = HeadOptions.skip_ignored,
    datasets: Optional[int] = None,
) -> run.Config[pl.Callback]:
    """The ``DistLoss`` callback: ``trainer.callbacks+=distloss``.

    ``fused_head=None`` means ``"auto"``. ``datasets`` is the number in a blend, each of which then gets its own loss.
    """
    loss = None
    if datasets is not None:
        blend = run.Config(BlendLoss, label_smoothing=label_smoothing, z_loss=z_loss, datasets=datasets)
        loss = run.Config(nemo_distloss.nemo.LossReduction, blend, val_drop_last=True)
    elif label_smoothing or z_loss:
        loss = run.Config(nemo_distloss.MaskedTokenLossReduction, label_smoothing=label_smoothing, z_loss=z_loss)
    return _Addable(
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
def distloss_moe_layers(
    balance_over_dp: bool = False, shared_expert_gate: bool = False, exact_balance: bool = False
) -> run.Partial:
    """Our MoE layer in one of NeMo's models: ``model.config.transformer_layer_spec=distloss_moe_layers``."""
    return run.Partial(
        moe_layers, balance_over_dp=balance_over_dp, shared_expert_gate=shared_expert_gate, exact_balance=exact_balance
    )


def _stock(name: str, task: str) -> run.Partial:
    try:
        factory = getattr(importlib.import_module(f"nemo.collections.llm.recipes.{name}"), f"{task}_recipe")
    except (ModuleNotFoundError, AttributeError):
        raise ValueError(f"NeMo has no {task} recipe named {name!r}") from None
    recipe = on_cpu(factory())
    recipe.trainer.devices = recipe.trainer.num_nodes = 1
    if fdl.get_callable(recipe.data) is llm.MockDataModule and recipe.data.tokenizer is None:
        recipe.data.tokenizer = run.Config(Tokenizer, size=50257)  # it would download GPT-2's, only to learn that size
    strategy = recipe.trainer.strategy
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model"):
        setattr(strategy, f"{kind}_parallel_size", 1)
    strategy.virtual_pipeline_model_parallel_size = None
    strategy.num_layers_in_first_pipeline_stage = strategy.num_layers_in_last_pipeline_stage = None
    strategy.sequence_parallel = False
    return recipe


@run.cli.factory(target=llm.pretrain)
def distloss_cpu(recipe: str) -> run.Partial:
    """One of NeMo's own pretraining recipes, on one CPU rank."""
    return _stock(recipe, "pretrain")


@run.cli.factory(target=llm.finetune, name="distloss_cpu")
def distloss_cpu_finetune(recipe: str) -> run.Partial:
    """One of NeMo's own fine-tuning recipes, on one CPU rank."""
    return _stock(recipe, "finetune")
