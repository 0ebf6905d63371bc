"""Refuses a config that cannot run, in the words of its keys, before any rank starts."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_distloss._checks import SIZE_LIMIT, check_choice, check_count, check_positive, check_range
from nemo_distloss._errors import explaining, is_refusal
from nemo_distloss.data.files import FORMATS, data_files, held_out_paths, reads_by_split, training_paths
from nemo_distloss.data.text import existing_file
from nemo_distloss.models.embedder import POOLINGS
from nemo_distloss.models.family import LORA_TARGETS, loadable_families
from nemo_distloss.moe import TopKRouter
from nemo_distloss.runs.files import format_in
from nemo_distloss.runs.recipe import Recipe, recipes
from nemo_distloss.runs.schema import Config, Data, Lora, Model, Moe, Parallel
from nemo_distloss.vocab.plan import HeadOptions, check_fused

NEEDED_SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")
_OF_SOME_FAMILIES = ("rotary_base", "num_query_groups", "tie_embeddings", "moe")
_MAX_SEED = 2**32 - 2**20  # numpy takes 32 bits, and Megatron adds to the seed by rank
# A model from scratch gets as many positions as its family is known for, if data.seq_length leaves that open.
DECODER_POSITIONS = 8192
_ENCODER_POSITIONS = 512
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


Rule = tuple[str, int | None, str, int]  # a key and its value; the keys that must divide it, and their product


def _data_rules(p: Parallel, data: Data) -> Iterator[Rule]:
    keys = "data.micro_batch_size * parallel.dp"
    samples = data.micro_batch_size * p.dp
    if p.vp > 1:  # interleaving takes the micro-batches in groups
        keys += " * parallel.pp"
        samples *= p.pp
    yield "data.global_batch_size", data.global_batch_size, keys, samples
    if p.cp > 1:
        yield "data.seq_length", data.seq_length, "2 * parallel.cp", 2 * p.cp
    if p.sequence_parallel:
        yield "data.seq_length", data.seq_length, "parallel.tp * parallel.cp", p.tp * p.cp


def _model_rules(p: Parallel, model: Model) -> Iterator[Rule]:
    heads = model.num_attention_heads or 1
    rotary = model.family and "rotary_base" in loadable_families()[model.family].keys
    if rotary:  # rotary embeddings turn pairs of a head's columns
        yield "model.hidden_size", model.hidden_size, "2 * model.num_attention_heads", 2 * heads
    else:
        yield "model.hidden_size", model.hidden_size, "model.num_attention_heads", heads
    yield "model.num_attention_heads", model.num_attention_heads, "model.num_query_groups", model.num_query_groups or 1
    for name in ("num_attention_heads", "num_query_groups", "ffn_hidden_size"):
        yield f"model.{name}", getattr(model, name), "parallel.tp", p.tp
    yield "model.num_layers", model.num_layers, "parallel.pp" + " * parallel.vp" * (p.vp > 1), p.pp * p.vp
    if model.lora is not None:
        yield "model.lora.rank", model.lora.rank, "parallel.tp", p.tp
    if model.moe is not None:
        yield "model.moe.num_experts", model.moe.num_experts, "parallel.ep", p.ep
        keys = "parallel.ep" + " * parallel.expert_tp" * (p.expert_tp != 1)
        yield "parallel.dp * parallel.tp * parallel.cp", p.dp * p.tp * p.cp, keys, p.ep * (p.expert_tp or 1)
        yield "model.ffn_hidden_size", model.ffn_hidden_size, "parallel.expert_tp", p.expert_tp or 1


def check_layout(parallel: Parallel, model: Model, data: Data | None = None) -> None:
    """Sizes that are ``None``, because a source has yet to be read, pass."""
    rules = [*_model_rules(parallel, model), *(_data_rules(parallel, data) if data else ())]
    problems = [
        f"{key} = {value} must be a multiple of {keys} = {product}"
        for key, value, keys, product in rules
        if value is not None and value % product
    ]
    if parallel.vp > 1 and parallel.pp == 1:
        problems.append("parallel.vp interleaves pipeline stages, so it needs parallel.pp above 1")
    if problems:
        raise ValueError("this layout is impossible: " + "; ".join(problems))


def check_pipeline_can_train(config: Config, recipe: Recipe) -> None:
    """With two interleaved stages and two micro-batches, Megatron's exchange of varying shapes deadlocks."""
    parallel = config.parallel
    micro_batches = config.data.global_batch_size // (config.data.micro_batch_size * parallel.dp)
    if recipe.varying_lengths and parallel.vp > 1 and parallel.pp == micro_batches == 2:
        raise ValueError(
            f"with parallel.pp=2 and parallel.vp, recipe={config.recipe} needs at least 4 micro-batches in a step, "
            "and has 2: lower data.micro_batch_size, or raise data.global_batch_size"
        )


def _check_experts(moe: Moe) -> None:
    for name in ("num_experts", "layer_freq", "shared_ffn_size", "capacity_factor", "scale"):
        if (value := getattr(moe, name)) is not None:
            check_positive(f"model.moe.{name}", value)
    for name in ("aux_loss", "seq_aux_loss", "z_loss"):
        check_range(f"model.moe.{name}", getattr(moe, name), 0)
    check_range("model.moe.top_k", moe.top_k, 1, moe.num_experts)
    check_choice("model.moe.drop_policy", moe.drop_policy, ("probs", "position"))
    check_choice("model.moe.score_function", moe.score_function, ("softmax", "sigmoid"))
    if moe.normalize and moe.top_k == 1:
        raise ValueError("with model.moe.top_k=1 a normalised weight is always 1: set model.moe.normalize=false")
    if moe.score_function == "sigmoid" and moe.top_k > 1 and not moe.normalize:
        raise ValueError("Megatron always normalises sigmoid scores: set model.moe.normalize=true")
    if moe.expert_bias and moe.score_function != "sigmoid":
        raise ValueError("model.moe.expert_bias needs model.moe.score_function=sigmoid")
    if moe.shared_gate and moe.shared_ffn_size is None:
        raise ValueError("model.moe.shared_gate needs model.moe.shared_ffn_size")
    with explaining("in model.moe,"):
        TopKRouter(moe.top_k, num_groups=moe.num_groups, group_topk=moe.group_topk).check_fits(moe.num_experts)


def _check_lora(config: Config, lora: Lora) -> None:
    takers = [name for name, recipe in recipes().items() if recipe.lora_lr]
    if config.recipe not in takers:
        raise ValueError(f"model.lora is for recipe={' and recipe='.join(takers)}, got recipe={config.recipe}")
    if lora.rank is None:
        raise ValueError("model.lora needs model.lora.rank")
    check_count("model.lora.rank", lora.rank)
    lora.alpha = float(lora.rank) if lora.alpha is None else lora.alpha
    check_positive("model.lora.alpha", lora.alpha)
    for target in lora.targets or [""]:
        check_choice("each of model.lora.targets", target.strip(), LORA_TARGETS)
    lora.targets = [target for target in LORA_TARGETS if target in map(str.strip, lora.targets)]


def _check_embedder(config: Config, recipe: Recipe) -> None:
    model = config.model
    for name in ("pooling", "query_prompt", "document_prompt", "max_seq_length"):
        if getattr(model, name) is not None and not recipe.embeds:
            raise ValueError(f"model.{name} is for an embedding model, and recipe={config.recipe} trains none")
    if model.pooling is not None:
        model.pooling = model.pooling.strip().lower()
        check_choice("model.pooling", model.pooling, POOLINGS)
    if model.max_seq_length is not None:
        check_count("model.max_seq_length", model.max_seq_length, 3)


def _check_model(config: Config, recipe: Recipe) -> None:
    model = config.model
    parallel = config.parallel
    check_range("model.dropout", model.dropout, 0, 1)
    if model.lora is not None:
        _check_lora(config, model.lora)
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
        type(choice.default)(**choice.arguments(config.loss))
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
        data.format = data.format.strip().lower()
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


def world_size(config: Config) -> int:
    return config.parallel.dp * config.parallel.tp * config.parallel.pp * config.parallel.cp


def _settle_layout(config: Config, model: Model) -> None:
    """Fill in the parts of the layout that the config leaves open, and check it."""
    parallel = config.parallel
    has_experts = model.moe is not None
    if parallel.sequence_parallel is None:
        parallel.sequence_parallel = has_experts
    parallel.sequence_parallel &= parallel.tp > 1
    if has_experts and parallel.tp > 1 and not parallel.sequence_parallel:
        raise ValueError("experts under parallel.tp need parallel.sequence_parallel=true")
    if has_experts and parallel.expert_tp is None:  # as wide as TP, unless the experts need those ranks
        parallel.expert_tp = 1 if parallel.dp * parallel.cp % parallel.ep else parallel.tp
    check_layout(parallel, model, config.data)


def sizes_of(settings: Mapping[str, Any]) -> Model:
    """Those of Megatron's settings that a layout must divide."""
    names = "num_layers", "ffn_hidden_size", "num_attention_heads", "num_query_groups"
    experts = settings.get("num_moe_experts")
    sizes: dict[str, Any] = {name: settings.get(name) for name in names}
    return Model(**sizes, moe=Moe(experts) if experts else None)


def check_model_fits(config: Config, settings: Mapping[str, Any]) -> None:
    """What can only be checked, and settled, once Megatron's settings for the source are known."""
    source = config.model.source
    positions = settings["seq_length"]
    if config.data.seq_length is None:
        config.data.seq_length = (settings.get("embedder") or {}).get("max_seq_length") or positions
    if settings["position_embedding_type"] == "learned_absolute" and config.data.seq_length > positions:
        raise ValueError(f"data.seq_length = {config.data.seq_length}, but {source} has {positions} positions")
    model = sizes_of(settings)
    if model.moe is None and config.parallel.ep > 1:
        raise ValueError(f"parallel.ep needs a model with experts, and {source} has none")
    _check_something_is_adapted(config.model.lora, model.moe is not None and settings.get("moe_layer_freq") == 1)
    _settle_layout(config, model)


def _check_something_is_adapted(lora: Lora | None, has_only_experts: bool) -> None:
    if lora and has_only_experts and all(LORA_TARGETS[target] == "mlp" for target in lora.targets):
        raise ValueError(f"LoRA does not adapt experts, so model.lora.targets={lora.targets} leaves nothing to train")


def validate(config: Config, recipe: Recipe) -> None:
    """Check ``config``, and fill in what it leaves open. With a source, ``check_model_fits`` does the rest."""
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
    if model.source is None:
        positions = _ENCODER_POSITIONS if recipe.encoder else DECODER_POSITIONS
        config.data.seq_length = config.data.seq_length or positions
        _check_something_is_adapted(model.lora, model.moe is not None and model.moe.layer_freq == 1)
        _settle_layout(config, model)
    else:
        check_layout(parallel, model, config.data)
