"""What ``nemo`` can name on its command line. Every ``nemo`` call imports this module.

Each recipe takes a Hydra file as ``config`` and space-separated ``overrides``, exactly as
``nemo-distloss train`` does, and returns a ``run.Partial`` of ``llm.pretrain``. Those that take a source are also
offered to ``llm.finetune``.
"""

import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Optional

import nemo_distloss.nemo  # isort: skip  (first, so that a missing NeMo is explained)

import fiddle as fdl
import lightning.pytorch as pl
import nemo_run as run
import yaml
from megatron.core.transformer.spec_utils import ModuleSpec
from nemo.collections import llm

from nemo_distloss.cpu.mock import MockTriplets
from nemo_distloss.cpu.recipe import on_cpu
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.losses import Loss
from nemo_distloss.models.layers.specs import moe_layers
from nemo_distloss.nemo.reductions import as_config
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.build.assemble import assemble
from nemo_distloss.runs.build.stock import MOCK_VOCABULARIES, stock_recipe
from nemo_distloss.runs.config.compose import load
from nemo_distloss.runs.config.defaults import runs_on_gpu
from nemo_distloss.runs.config.schema import Config
from nemo_distloss.vocab.head.plan import HeadOptions


def for_this_machine(recipe: run.Partial, config: Config) -> run.Partial:
    if runs_on_gpu(config.trainer):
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
        fdl.build(self)  # NeMo-Run hides what a factory raises, and would otherwise build this only in the job
        return [*(callbacks or ()), run.Config(fdl.get_callable(self), **fdl.ordered_arguments(self))]

    def __repr__(self) -> str:
        """NeMo-Run prints this several times around the message of a refusal."""
        return " ".join(super().__repr__().split())


def _as_typed(value: Any) -> Any:
    """NeMo-Run leaves ``false`` as a text. It cuts a factory's arguments at each comma, so a list is ``[64 128]``."""
    if isinstance(value, str) and re.fullmatch(r"true|false|\[.*\]", value, re.IGNORECASE):
        return yaml.safe_load(re.sub(r"(?<=[^\s\[,])\s+", ", ", value))
    return value


@run.cli.factory
def distloss(
    fused_head: Optional[bool] = None,
    vocab_size: Optional[int] = None,
    label_smoothing: Optional[float] = None,
    z_loss: Optional[float] = None,
    val_drop_last: Optional[bool] = None,
    schedule: str = HeadOptions.schedule,
    chunk_size: Optional[int] = HeadOptions.chunk_size,
    skip_ignored: bool = HeadOptions.skip_ignored,
    datasets: Any = None,
    *,
    loss: Any = None,
    **options: Any,
) -> run.Config[pl.Callback]:
    """The ``DistLoss`` callback: ``trainer.callbacks+=distloss``, or ``distloss(loss=NAME,OPTION=VALUE)``.

    ``fused_head=None`` means ``"auto"``. ``datasets`` are those of a blend, each of which then gets its own loss.
    """
    named = {"label_smoothing": label_smoothing, "z_loss": z_loss, "datasets": datasets}
    options |= {name: value for name, value in named.items() if value is not None}
    return _Addable(
        nemo_distloss.DistLoss,
        as_config(loss, run.Config) if isinstance(loss, Loss) else loss,  # NeMo-Run calls a path that it can import
        "auto" if fused_head is None else fused_head,
        vocab_size,
        val_drop_last=val_drop_last,
        schedule=schedule,
        chunk_size=chunk_size,
        skip_ignored=skip_ignored,
        **{name: _as_typed(value) for name, value in options.items()},
    )


@run.cli.factory
def distloss_audit() -> run.Config[pl.Callback]:
    """Logs how unevenly the stock loss weighs tokens, and changes nothing: ``trainer.callbacks+=distloss_audit``."""
    return _Addable(nemo_distloss.nemo.DistLossAudit)


@run.cli.factory(target=ModuleSpec)
def distloss_moe_layers(
    balance_over_dp: bool = False, shared_expert_gate: bool = False, exact_balance: bool = False
) -> run.Partial:
    """Our MoE layer in one of NeMo's models: ``model.config.transformer_layer_spec=distloss_moe_layers``."""
    return run.Partial(
        moe_layers, balance_over_dp=balance_over_dp, shared_expert_gate=shared_expert_gate, exact_balance=exact_balance
    )


def _pretraining_of_embedder(name: str, **options: Any) -> run.Partial:
    """NeMo only fine-tunes these. This is that recipe, from random weights and on mock data."""
    recipe = stock_recipe(name, "finetune", **options)
    sizes = {key: getattr(recipe.data, key) for key in ("seq_length", "micro_batch_size", "global_batch_size")}
    tokenizer = run.Config(Tokenizer, size=MOCK_VOCABULARIES[llm.BERTMockDataModule])
    parts = {key: getattr(recipe, key) for key in ("model", "trainer", "log", "optim")}
    return run.Partial(llm.pretrain, data=run.Config(MockTriplets, tokenizer, **sizes), **parts)


def _on_one_cpu(recipe: run.Partial) -> run.Partial:
    recipe = on_cpu(recipe)
    recipe.trainer.devices = recipe.trainer.num_nodes = 1
    # The mock data would download their tokenizer, only to learn its size.
    if (size := MOCK_VOCABULARIES.get(fdl.get_callable(recipe.data))) and not getattr(recipe.data, "tokenizer", None):
        recipe.data.tokenizer = run.Config(Tokenizer, size=size)
    strategy = recipe.trainer.strategy
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model"):
        setattr(strategy, f"{kind}_parallel_size", 1)
    strategy.virtual_pipeline_model_parallel_size = None
    strategy.num_layers_in_first_pipeline_stage = strategy.num_layers_in_last_pipeline_stage = None
    strategy.sequence_parallel = False
    return recipe


@run.cli.factory(target=llm.pretrain)
def distloss_cpu(recipe: str, **options: Any) -> run.Partial:
    """One of NeMo's own pretraining recipes, on one CPU rank. ``options`` are that recipe's."""
    if recipe == "e5_340m":
        return _on_one_cpu(_pretraining_of_embedder(recipe, **options))
    return _on_one_cpu(stock_recipe(recipe, "pretrain", **options))


@run.cli.factory(target=llm.finetune, name="distloss_cpu")
def distloss_cpu_finetune(recipe: str, **options: Any) -> run.Partial:
    """One of NeMo's own fine-tuning recipes, on one CPU rank. ``options`` are that recipe's."""
    return _on_one_cpu(stock_recipe(recipe, "finetune", **options))
