"""Fits a config's parallel layout and sequence length to its model, and refuses a layout that is impossible."""

from collections.abc import Iterator, Mapping
from typing import Any

from nemo_distloss.models.family import loadable_families
from nemo_distloss.models.lora_targets import LORA_TARGETS
from nemo_distloss.runs.config.schema import Config, Data, Lora, Model, Moe, Parallel

# A model from scratch gets as many positions as its family is known for, if data.seq_length leaves that open.
DECODER_POSITIONS = 8192
_ENCODER_POSITIONS = 512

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


def check_pipeline_can_train(config: Config, on_gpu: bool) -> None:
    """On gloo, Megatron's exchange of shapes deadlocks if an even interleaved PP has as many micro-batches as ranks.

    NCCL may buffer so small a message. So on a GPU more than two ranks are let through, and stored runs of them resume.
    """
    parallel = config.parallel
    micro_batches = config.data.global_batch_size // (config.data.micro_batch_size * parallel.dp)
    can_deadlock = parallel.pp == 2 or (parallel.pp % 2 == 0 and not on_gpu)
    if config.definition.varying_lengths and parallel.vp > 1 and can_deadlock and micro_batches == parallel.pp:
        raise ValueError(
            f"with parallel.pp={parallel.pp} and parallel.vp, recipe={config.recipe} needs at least {2 * parallel.pp} "
            f"micro-batches in a step, and has {micro_batches}: lower data.micro_batch_size, or raise "
            "data.global_batch_size"
        )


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


def fit_to_source(config: Config, settings: Mapping[str, Any]) -> None:
    """Fill in the length and the layout that ``config`` leaves open, from Megatron's settings for its source."""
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


def fit_to_own_model(config: Config) -> None:
    """Likewise, for a model that starts from scratch."""
    model = config.model
    positions = _ENCODER_POSITIONS if config.definition.encoder else DECODER_POSITIONS
    config.data.seq_length = config.data.seq_length or positions
    _check_something_is_adapted(model.lora, model.moe is not None and model.moe.layer_freq == 1)
    _settle_layout(config, model)
