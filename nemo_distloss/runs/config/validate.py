"""Refuses a config that cannot run, in the words of its keys, before any rank starts."""

import importlib.util
from pathlib import Path

from nemo_distloss._checks import SIZE_LIMIT, check_choice, check_count, check_positive, check_range
from nemo_distloss._errors import explaining, is_refusal
from nemo_distloss.data.files.paths import FORMATS, data_files, held_out_paths, reads_by_split, training_paths
from nemo_distloss.data.files.text import existing_file
from nemo_distloss.models.family import loadable_families
from nemo_distloss.models.hub.embedder import POOLINGS
from nemo_distloss.models.lora_targets import LORA_TARGETS
from nemo_distloss.moe.router import SCORE_FUNCTIONS, TopKRouter
from nemo_distloss.runs.config.layout import check_layout, world_size
from nemo_distloss.runs.config.recipe import Recipe
from nemo_distloss.runs.config.schema import Config, Lora, Moe
from nemo_distloss.runs.store.files import format_in
from nemo_distloss.vocab.head.plan import HeadOptions, check_fused

NEEDED_SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")
_OF_SOME_FAMILIES = ("rotary_base", "num_query_groups", "tie_embeddings", "moe")
_MAX_SEED = 2**32 - 2**20  # numpy takes 32 bits, and Megatron adds to the seed by rank
_LIMITED = {
    "data": ("seq_length", "micro_batch_size", "global_batch_size"),
    "trainer": ("max_steps", "epochs"),
    "model": (*NEEDED_SIZES, "max_seq_length"),
    "loss": ("num_hard_negatives",),
}
_SHAPE = ("family", *NEEDED_SIZES, "init_std", *_OF_SOME_FAMILIES)


def indexed_prefix(path: str | None) -> str | None:
    """The common start of Megatron's ``.bin`` and ``.idx`` files, if ``path`` names them."""
    prefix = (path or "").removesuffix(".bin").removesuffix(".idx")
    return prefix if path and (prefix != path or Path(f"{prefix}.idx").exists()) else None


def _check_experts(moe: Moe) -> None:
    for name in ("num_experts", "layer_freq", "shared_ffn_size", "capacity_factor", "scale"):
        if (value := getattr(moe, name)) is not None:
            check_positive(f"model.moe.{name}", value)
    for name in ("aux_loss", "seq_aux_loss", "z_loss"):
        check_range(f"model.moe.{name}", getattr(moe, name), 0)
    check_range("model.moe.top_k", moe.top_k, 1, moe.num_experts)
    check_choice("model.moe.drop_policy", moe.drop_policy, ("probs", "position"))
    check_choice("model.moe.score_function", moe.score_function, SCORE_FUNCTIONS)
    if moe.normalize and moe.top_k == 1:
        raise ValueError("with model.moe.top_k=1 a normalised weight is always 1: set model.moe.normalize=false")
    if moe.score_function != "softmax" and moe.top_k > 1 and not moe.normalize:
        raise ValueError(f"Megatron always normalises {moe.score_function} scores: set model.moe.normalize=true")
    if moe.expert_bias and moe.score_function != "sigmoid":
        raise ValueError("model.moe.expert_bias needs model.moe.score_function=sigmoid")
    if moe.shared_gate and moe.shared_ffn_size is None:
        raise ValueError("model.moe.shared_gate needs model.moe.shared_ffn_size")
    with explaining("in model.moe,"):
        TopKRouter(moe.top_k, num_groups=moe.num_groups, group_topk=moe.group_topk).check_fits(moe.num_experts)


def _check_lora(config: Config, lora: Lora) -> None:
    if not config.definition.lora_lr:
        raise ValueError(f"model.lora is for fine-tuning, as with recipe=sft, and recipe={config.recipe} takes none")
    if lora.rank is None:
        raise ValueError("model.lora needs model.lora.rank")
    check_count("model.lora.rank", lora.rank)
    check_positive("model.lora.alpha", lora.alpha or 0)
    for target in lora.targets or [""]:
        check_choice("each of model.lora.targets", target, LORA_TARGETS)


def _check_embedder(config: Config, recipe: Recipe) -> None:
    model = config.model
    for name in ("pooling", "query_prompt", "document_prompt", "max_seq_length"):
        if getattr(model, name) is not None and not recipe.embeds:
            raise ValueError(f"model.{name} is for an embedding model, and recipe={config.recipe} trains none")
    if model.pooling is not None:
        check_choice("model.pooling", model.pooling, POOLINGS)
    if model.max_seq_length is not None:
        check_count("model.max_seq_length", model.max_seq_length, 3)


def _check_model(config: Config, recipe: Recipe) -> None:
    model = config.model
    parallel = config.parallel
    check_range("model.dropout", model.dropout, 0, 1)
    if model.lora is not None:
        _check_lora(config, model.lora)
    if recipe.needs_teacher and model.teacher is None:
        raise ValueError(
            f"recipe={config.recipe} needs model.teacher: a Hugging Face model, a NeMo checkpoint or a run's out_dir"
        )
    if model.teacher is not None and not recipe.needs_teacher:
        raise ValueError(f"model.teacher is for recipe=distill, and recipe={config.recipe} takes none")
    if model.source is not None:
        if given := [name for name in _SHAPE if getattr(model, name) is not None]:
            raise ValueError(f"model.source decides the model's shape, so model.{given[0]} cannot be set with it")
        if not recipe.takes_source:
            raise ValueError(f"recipe={config.recipe} trains from scratch, and takes no model.source")
    elif model.family is None:
        raise ValueError(
            "model=pretrained needs model.source: a Hugging Face model, a NeMo checkpoint or a run's out_dir"
        )
    else:
        families = {
            name: family
            for name, family in loadable_families().items()
            if family.encoder == recipe.encoder
            and not family.expert_weights
            and ("moe" in family.keys or not recipe.needs_experts)
        }
        check_choice(f"model.family, for recipe={config.recipe},", model.family, families)
        for name in NEEDED_SIZES:
            check_count(f"model.{name}", getattr(model, name))
        for name in _OF_SOME_FAMILIES:
            if getattr(model, name) is not None and name not in families[model.family].keys:
                raise ValueError(f"model.family={model.family} has no model.{name}")
        for name in ("num_query_groups", "rotary_base", "init_std"):
            if (value := getattr(model, name)) is not None:
                check_positive(f"model.{name}", value)
    if model.moe is not None:
        _check_experts(model.moe)
    elif recipe.needs_experts or (model.source is None and (parallel.ep > 1 or parallel.expert_tp is not None)):
        raise ValueError(
            "recipe=moe, parallel.ep and parallel.expert_tp need a model with experts, such as model=moe_top2"
        )


def _check_loss(config: Config, recipe: Recipe) -> None:
    choice = recipe.losses[config.loss.name]
    head = choice.head_options(config.loss)
    with explaining("in the loss group,"):
        check_fused(head.pop("fused_head", "auto"), HeadOptions(**head))
        type(choice.loss)(**choice.arguments(config.loss))
    if getattr(config.loss, "pool", None) == "step" and not getattr(config.loss, "global_in_batch_negatives", True):
        raise ValueError("loss.pool=step always pools over DP, so loss.global_in_batch_negatives cannot be false")
    if choice.head == "per_token" and head["schedule"] == "chunk":
        raise ValueError(
            f"loss.schedule=chunk serves only a sum over tokens, which loss={config.loss.name} is not: "
            "use keep or recompute"
        )


def _check_indexed_files(config: Config, recipe: Recipe, paths: list[str]) -> None:
    if not recipe.reads_indexed_files:
        raise ValueError(f"recipe={config.recipe} cannot read Megatron's .bin and .idx files")
    if config.data.path is None or not all(map(indexed_prefix, paths)):
        raise ValueError("data.path and data.validation_path must both be Megatron's .bin files, or neither")
    for prefix in map(indexed_prefix, paths):
        if config.data.tokenizer is None and config.model.source is None:
            raise ValueError(f"give data.tokenizer: the one that {prefix}.bin was made with")
        existing_file(f"{prefix}.bin")
        existing_file(f"{prefix}.idx")


def _check_data(config: Config, recipe: Recipe) -> None:
    data = config.data
    minima = {"seq_length": 8, "micro_batch_size": 1, "global_batch_size": 1, "max_validation_samples": 1}
    for name, minimum in minima.items():
        if (value := getattr(data, name)) is not None:
            check_count(f"data.{name}", value, minimum)
    for name in ("validation_fraction", "mask_probability"):
        check_range(f"data.{name}", getattr(data, name, 0), 0, 1)
    if data.validation_path is not None and data.validation_fraction:
        raise ValueError("data.validation_path is what is held out, so data.validation_fraction cannot be set with it")
    paths = [path for path in (data.path, data.validation_path) if path is not None]
    if data.format is not None:
        formats = [name for name in FORMATS if name != "text" or recipe.reads_prose]
        check_choice(f"data.format, for recipe={config.recipe},", data.format, formats)
        if not paths or any(map(indexed_prefix, paths)):
            raise ValueError("data.format needs a data.path that holds text or records")
    if any(map(indexed_prefix, paths)):
        _check_indexed_files(config, recipe, paths)
    else:
        by_split = reads_by_split(format_in(Path(config.out_dir)), data.validation_fraction)
        if data.path is not None:
            chosen = training_paths(data.path, data.validation_path, by_split)
            data_files(data.path, data.format, recipe.reads_prose, chosen)
        if data.validation_path is not None:
            chosen = held_out_paths(data.validation_path, data.path, by_split)
            data_files(data.validation_path, data.format, recipe.reads_prose, chosen)
    if (template := getattr(data, "chat_template", None)) is not None:
        existing_file(template)


def _check_trainer(config: Config) -> None:
    trainer = config.trainer
    if (trainer.max_steps is None) == (trainer.epochs is None):
        raise ValueError(
            "a run needs one of trainer.max_steps and trainer.epochs, and the other must be null, "
            f"got max_steps={trainer.max_steps} and epochs={trainer.epochs}"
        )
    if trainer.max_steps is not None:
        check_count("trainer.max_steps", trainer.max_steps)
    if trainer.epochs is not None:
        check_positive("trainer.epochs", trainer.epochs)
    for name, minimum in {"checkpoint_interval": 1, "nodes": 1, "warmup_steps": 0, "seed": 1}.items():
        check_count(f"trainer.{name}", getattr(trainer, name), minimum)
    check_count("trainer.keep_checkpoints", trainer.keep_checkpoints, 0)
    check_range("trainer.seed", trainer.seed, 1, _MAX_SEED)
    for name in ("tensorboard", "wandb"):
        if getattr(trainer, name) and importlib.util.find_spec(name) is None:
            raise ValueError(f"trainer.{name} needs a package that is not installed: pip install {name}")
    check_range("trainer.lr", trainer.lr, 0)
    check_range("trainer.min_lr", trainer.min_lr or 0, 0, trainer.lr)
    check_range("trainer.weight_decay", trainer.weight_decay, 0)
    check_range("trainer.clip_grad", trainer.clip_grad, 0)
    check_choice("trainer.precision", trainer.precision, ("fp32", "bf16"))
    check_choice("trainer.accelerator", trainer.accelerator, ("auto", "cpu", "gpu"))
    if world_size(config) % trainer.nodes:
        raise ValueError(
            f"the layout's {world_size(config)} ranks must be a multiple of trainer.nodes = {trainer.nodes}"
        )


def _check_limits(config: Config, recipe: Recipe) -> None:
    for group, names in _LIMITED.items():
        for name in names:
            if (value := getattr(getattr(config, group), name, None) or 0) >= SIZE_LIMIT:
                raise ValueError(f"{group}.{name} must be below the limit of {SIZE_LIMIT:,}, got {value:,}")


def validate(config: Config, recipe: Recipe) -> None:
    """Check each key of ``config``, and change none. ``layout`` checks the rest, once the model is known."""
    parallel = config.parallel
    model = config.model
    try:
        for name in ("dp", "tp", "pp", "cp", "ep", "vp"):
            check_count(f"parallel.{name}", getattr(parallel, name))
        if parallel.expert_tp is not None:
            check_count("parallel.expert_tp", parallel.expert_tp)
        for check in (_check_limits, _check_model, _check_embedder, _check_loss, _check_data):
            check(config, recipe)
        _check_trainer(config)
    except TypeError as error:
        if not is_refusal(error):
            raise
        raise ValueError(str(error)) from None
    if parallel.sequence_parallel and parallel.tp > 1 and recipe.encoder:
        raise ValueError(f"recipe={config.recipe} does not support parallel.sequence_parallel")
    if model.source is not None:  # what needs none of its sizes, before it is read
        check_layout(parallel, model, config.data)
