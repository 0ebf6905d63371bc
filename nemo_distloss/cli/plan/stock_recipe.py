"""The job that one of NeMo's own recipes would be with ``trainer.callbacks+=distloss``. No model is built."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import nemo_distloss.recipes.factories  # noqa: F401  # isort: skip  (first, so that a missing NeMo is explained)

import fiddle as fdl
import nemo_run as run
import torch
from megatron.core.transformer import TransformerConfig
from nemo.collections import llm
from nemo.collections.llm.bert.model.base import BertConfig
from nemo.collections.llm.gpt.model.ssm import SSMConfig
from nemo.lightning.megatron_parallel import MegatronLossReduction
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback
from nemo_run.cli.cli_parser import CLIException, parse_cli_args

from nemo_distloss._names import nearest
from nemo_distloss.cli.plan.job import DTYPES, SIZE_KEYS, Job, Sizes, padded, size_of_text
from nemo_distloss.cpu.recipe import CPU_MODELS
from nemo_distloss.losses import BertLoss, PreferenceLoss, RankingLoss
from nemo_distloss.megatron.head.output_layer import UNDER_FSDP, obstacle_in_config
from nemo_distloss.megatron.moe.settings import check_exact_balance, refused_settings
from nemo_distloss.megatron.stacks.settings import refused_step_settings
from nemo_distloss.models.layers.specs import moe_layers, moe_options
from nemo_distloss.nemo import DistLoss
from nemo_distloss.runs.build.stock import MOCK_VOCABULARIES, stock_recipe, stock_recipes

# Megatron's config refuses these where Transformer Engine is missing. None of them concerns the head.
_FUSIONS = ("apply_rope_fusion", "bias_activation_fusion", "moe_permute_fusion")


@contextmanager
def _as_nemos_error(name: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, CLIException, TypeError, ValueError) as error:
        message = str(error).partition(" (Argument: ")[0].partition("\n\nFiddle context")[0]
        raise ValueError(f"{name} cannot be configured: {message}") from None


def _recipe(factory: str, overrides: Sequence[str]) -> run.Partial:
    """``factory`` is ``NAME`` or ``NAME(OPTION=VALUE,...)``. The recipe is for pretraining, if NeMo has one."""
    name, _, arguments = factory.removesuffix(")").partition("(")
    tasks = {each: task for task in ("finetune", "pretrain") for each in stock_recipes(task)}
    if name not in tasks:
        raise ValueError(
            f"NeMo has no recipe named {name!r}; the nearest is {nearest(name, tasks)}. Ours are chosen by recipe=NAME."
        )
    with _as_nemos_error(name):
        given = [each.strip() for each in arguments.split(",") if each]
        options = fdl.ordered_arguments(parse_cli_args(stock_recipes(tasks[name])[name], given))
        try:
            recipe = stock_recipe(name, tasks[name], **options)
        except NotImplementedError:  # a distilled model has a pretraining recipe only to say so
            recipe = stock_recipe(name, "finetune", **options)
        return parse_cli_args(recipe, list(overrides))


def _arguments(config: Any) -> dict[str, Any]:
    return fdl.ordered_arguments(config, include_defaults=True) if isinstance(config, fdl.Buildable) else {}


def _as_it_will_run(recipe: run.Partial) -> TransformerConfig:
    """NeMo copies settings from the strategy, the precision plugin and the overlap callback into the model's config."""
    config = fdl.build(fdl.copy_with(recipe.model.config, **dict.fromkeys(_FUSIONS, False)))
    trainer = recipe.trainer
    plugins = trainer.plugins if isinstance(trainer.plugins, list) else [trainer.plugins]
    overlaps = [each for each in trainer.callbacks or () if fdl.get_callable(each) is MegatronCommOverlapCallback]
    for source in (trainer.strategy, *plugins, *overlaps):
        given = _arguments(source)
        vars(config).update({key: value for key, value in given.items() if hasattr(config, key) and value is not None})
        if dtype := {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(given.get("precision", "")):
            config.params_dtype = given.get("params_dtype") or dtype
    return config


def _own_reduction(recipe: run.Partial, config: TransformerConfig) -> MegatronLossReduction:
    """NeMo's module makes its network only once it is set up."""
    kind = fdl.get_callable(recipe.model)
    return CPU_MODELS.get(kind, kind)(config=config).training_loss_reduction


def _tokenizers_size(recipe: run.Partial) -> int:
    tokenizer = _arguments(recipe.data).get("tokenizer") or _arguments(recipe.model).get("tokenizer")
    if tokenizer is None and fdl.get_callable(recipe.data) in MOCK_VOCABULARIES:
        return MOCK_VOCABULARIES[fdl.get_callable(recipe.data)]
    try:
        return fdl.build(tokenizer).vocab_size
    except (AttributeError, OSError, ValueError):
        raise ValueError(
            "the recipe's vocabulary is that of a tokenizer which is not here: give vocab_size=N"
        ) from None


def _obstacle(recipe: run.Partial, config: TransformerConfig, callback: DistLoss) -> str | None:
    strategy = _arguments(recipe.trainer.strategy)
    ddp = _arguments(strategy.get("ddp"))
    if not callback.fused_head:
        return "fused_head is false"
    if not isinstance(config, llm.GPTConfig | BertConfig | SSMConfig):
        return f"the model of {type(config).__name__} has its own forward or output layer"
    if strategy.get("fsdp") or ddp.get("use_megatron_fsdp") or ddp.get("use_custom_fsdp"):
        return UNDER_FSDP
    return obstacle_in_config(config)


def _refused_of_experts(config: TransformerConfig) -> list[str]:
    refused = refused_settings(config)
    options = moe_options(config)
    try:
        if options.get("exact_balance"):
            check_exact_balance(config, options["balance_over_dp"])
    except ValueError as error:
        refused.append(str(error))
    return refused


def of_stock_recipe(name: str, words: Sequence[str]) -> Job:
    """``words`` are overrides, as ``nemo llm pretrain`` takes them, and sizes that replace the recipe's."""
    pairs = [word.partition("=") for word in words]
    given = {key: size_of_text(key, text) for key, _, text in pairs if key in SIZE_KEYS}
    recipe = _recipe(name, [word for word, (key, *_) in zip(words, pairs, strict=True) if key not in given])
    with _as_nemos_error(name):
        config = _as_it_will_run(recipe)
        own = _own_reduction(recipe, config)
        chosen = [each for each in recipe.trainer.callbacks or () if fdl.get_callable(each) is DistLoss]
        callback = fdl.build(chosen[0]) if chosen else DistLoss()
    refused = list(refused_step_settings(config))
    try:
        loss = callback.reduction_for(own).objective.loss
    except (TypeError, ValueError) as error:
        return Job(None, refused=[*refused, str(error).rstrip(".")])
    if isinstance(loss, RankingLoss):
        if config.context_parallel_size > 1:
            refused.append("context_parallel_size above 1: the model would pool one rank's slice of a sequence")
        return Job(None, refused=refused)
    if isinstance(loss, BertLoss) and loss.add_sop_loss and not (config.bert_binary_head and config.add_pooler):
        refused.append("add_sop_loss: it needs a model with bert_binary_head and add_pooler")
    of_experts = _refused_of_experts(config) if config.num_moe_experts else None
    if getattr(getattr(config, "transformer_layer_spec", None), "func", None) is moe_layers:
        refused += of_experts or ()
        of_experts = None
    options = callback.head.options
    obstacle = _obstacle(recipe, config, callback)
    if obstacle and callback.head.must_fuse:
        refused.append(f"fused_head=True, schedule and chunk_size: {obstacle}")

    data = _arguments(recipe.data)
    ddp = _arguments(_arguments(recipe.trainer.strategy).get("ddp"))
    dtype = next(name for name, each in DTYPES.items() if each == config.params_dtype)
    own_vocab_size = getattr(config, "vocab_size", None)
    found: dict[str, Any] = {
        "tokens": data["micro_batch_size"] * data["seq_length"] // config.context_parallel_size,
        "hidden_size": config.hidden_size,
        "vocab_size": given.get("vocab_size") or callback.vocab_size or own_vocab_size or _tokenizers_size(recipe),
        "tp": config.tensor_model_parallel_size,
        "dtype": dtype,
        "grad_dtype": "fp32" if getattr(config, "grad_reduce_in_fp32", ddp.get("grad_reduce_in_fp32", True)) else dtype,
        "loss": "dpo" if isinstance(loss, PreferenceLoss) else "masked_token",
        "schedule": options.schedule,
        "chunk_size": options.chunk_size,
    }
    sizes = Sizes(**found | given)
    multiple = getattr(config, "make_vocab_size_divisible_by", 128)
    remarks = []
    if not (own_vocab_size or given.get("vocab_size") or callback.vocab_size):
        remarks.append("The vocabulary is that of the recipe's tokenizer. For another, give vocab_size=N.")
    if config.cross_entropy_loss_fusion:
        remarks.append("The recipe has cross_entropy_loss_fusion, whose costs are not counted here.")
    if getattr(config, "mtp_num_layers", None):
        remarks.append("Each MTP layer runs the head once more.")
    return Job(
        sizes,
        max(own_vocab_size or padded(sizes.vocab_size, sizes.tp, multiple), sizes.vocab_size),
        skip_ignored=options.skip_ignored,
        is_frozen="peft" in dir(recipe) and recipe.peft is not None,
        obstacle=obstacle,
        refused=refused,
        refused_by_moe_layer=of_experts,
        remarks=remarks,
    )
