"""A recipe's model and tokenizer: from the ``model`` group, a Hugging Face model or a NeMo checkpoint."""

from pathlib import Path
from typing import NamedTuple

import fiddle as fdl
import nemo_run as run
import torch
from nemo.collections import llm

from nemo_distloss.data.module import Tokenizer
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.models.checkpoint.context import adapter_scale, describes_reward_model, our_tokenizer, read_context
from nemo_distloss.models.checkpoint.weights import embedding_rows
from nemo_distloss.models.family import Family, loadable_families
from nemo_distloss.models.hub.embedder import Embedder
from nemo_distloss.models.hub.load import has_own_head
from nemo_distloss.models.hub.weight_files import WeightFiles
from nemo_distloss.models.layers.encoder import EncoderModel
from nemo_distloss.models.layers.lora import LoraModel
from nemo_distloss.models.layers.reward import LoraRewardModel, RewardModel
from nemo_distloss.models.layers.specs import moe_layers, runs_transformer_engine
from nemo_distloss.models.nemo_configs import new_model, stored_model
from nemo_distloss.nemo.step import data_step
from nemo_distloss.runs.config.data_arguments import tokenizer_arguments
from nemo_distloss.runs.config.recipe import Recipe
from nemo_distloss.runs.config.schema import Config, Lora, Moe
from nemo_distloss.runs.config.source import HubSource, chosen_embedder, fit_to_checkpoint, fit_to_teacher, hub_source
from nemo_distloss.runs.store.checkpoints import nemo_checkpoint
from nemo_distloss.runs.store.files import format_in, started_run
from nemo_distloss.upgrade import rules_of

_TIED = "share_embeddings_and_output_weights"


class Start(NamedTuple):
    """The model, and where its first weights come from if they are not drawn."""

    model: run.Config
    tokenizer: run.Config
    hub_source: str | None = None
    checkpoint: Path | None = None
    lora_scale: float | None = None  # of the checkpoint's own adapters, which are merged into its weights


def _moe_settings(moe: Moe) -> dict[str, object]:
    balance: dict[str, object] = {"moe_aux_loss_coeff": moe.aux_loss}
    if moe.seq_aux_loss:
        balance["moe_router_load_balancing_type"] = ["aux_loss", "seq_aux_loss"]
        balance["moe_aux_loss_coeff"] = [moe.aux_loss, moe.seq_aux_loss]
    return balance | {
        "num_moe_experts": moe.num_experts,
        "moe_router_topk": moe.top_k,
        "moe_expert_capacity_factor": moe.capacity_factor,
        "moe_token_drop_policy": moe.drop_policy,
        "moe_router_pre_softmax": not moe.normalize,
        "moe_router_score_function": moe.score_function,
        "moe_router_num_groups": moe.num_groups,
        "moe_router_group_topk": moe.group_topk,
        "moe_router_topk_scaling_factor": moe.scale,
        "moe_z_loss_coeff": moe.z_loss or None,
        "moe_router_enable_expert_bias": moe.expert_bias,
        "moe_layer_freq": moe.layer_freq,
        "moe_shared_expert_intermediate_size": moe.shared_ffn_size,
    }


def _from_scratch(config: Config, recipe: Recipe) -> Start:
    shape = config.model
    family = loadable_families()[str(shape.family)]
    names = "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "rotary_base"
    settings = {name: value for name in names if (value := getattr(shape, name)) is not None}
    settings |= {"seq_length": config.data.seq_length, "init_method_std": shape.init_std or 0.02}
    tied = family.tied if shape.tie_embeddings is None else shape.tie_embeddings
    settings |= {"share_embeddings_and_output_weights": tied} | (_moe_settings(shape.moe) if shape.moe else {})
    model = new_model(family, settings)
    if shape.moe:
        options = {"balance_over_dp": shape.moe.balance_over_dp, "shared_expert_gate": shape.moe.shared_gate}
        model.config.transformer_layer_spec = run.Partial(moe_layers, **options)
    return Start(model, run.Config(Tokenizer, **tokenizer_arguments(config, recipe, None)))


def _stays_tied(config: Config, family: Family) -> bool:
    """For a source whose config ties its head. A run that has begun keeps the weights that it has."""
    if record := started_run(Path(config.out_dir)):
        return record["model"].get(_TIED, True)
    return not has_own_head(family, WeightFiles(str(config.model.source)))


def _from_hub(config: Config, recipe: Recipe, source: HubSource) -> Start:
    model = new_model(source.family, source.settings)
    if source.settings.get(_TIED):
        setattr(model.config, _TIED, _stays_tied(config, source.family))
    tokenizer = run.Config(Tokenizer, **tokenizer_arguments(config, recipe, source.vocabulary))
    return Start(model, tokenizer, config.model.source)


def _check_embeddings_suffice(tokenizer: run.Config, checkpoint: Path) -> None:
    if (tokens := fdl.build(tokenizer).vocab_size) > (rows := embedding_rows(checkpoint / "weights")):
        raise ValueError(
            f"the tokenizer {tokenizer.source} has {tokens} tokens, and {checkpoint} has embeddings for {rows}"
        )


def _from_checkpoint(config: Config, recipe: Recipe, checkpoint: Path) -> Start:
    routes_no_padding = recipe.varying_lengths and rules_of(format_in(Path(config.out_dir))).routes_no_padding
    model = stored_model(checkpoint, config.model.trust_checkpoint, routes_no_padding)
    described = read_context(checkpoint)["model"]
    kind = fdl.get_callable(model)
    if issubclass(kind, EncoderModel) != recipe.encoder:
        raise ValueError(f"recipe={config.recipe} cannot start from {checkpoint}, a {kind.__name__}")
    if describes_reward_model(described) and not recipe.scores:
        raise ValueError(f"recipe={config.recipe} cannot start from {checkpoint}, a reward model")
    fit_to_checkpoint(config, checkpoint, fdl.ordered_arguments(model.config, include_defaults=True))
    tokenizer = run.Config(Tokenizer, **tokenizer_arguments(config, recipe, model.config.vocab_size))
    if config.data.tokenizer or our_tokenizer(described) is None:
        _check_embeddings_suffice(tokenizer, checkpoint)
    return Start(model, tokenizer, checkpoint=checkpoint, lora_scale=adapter_scale(described))


def _with_our_layers(model: run.Config, lora: Lora | None, scores: bool) -> run.Config:
    """With LoRA's adapters, a score layer, or both."""
    if lora is None and not scores:
        return model
    kind = fdl.get_callable(model)
    if (kind.configure_model, kind.forward) != (llm.GPTModel.configure_model, llm.GPTModel.forward):
        subject = "model.lora" if lora else "recipe=reward"
        raise ValueError(f"{subject} adapts plain GPTs, and a {kind.__name__} has arithmetic of its own")
    if scores:
        setattr(model.config, _TIED, False)
    if lora is None:
        return run.Config(RewardModel, model.config)
    return run.Config(LoraRewardModel if scores else LoraModel, model.config, lora.rank, lora.alpha, lora.targets)


def _choose_fusions(settings: run.Config, config: Config) -> None:
    """With Transformer Engine, switch on those that NeMo's Llama has. The fused GELU would be another function."""
    trainer = config.trainer
    if trainer.accelerator == "cpu" or not runs_transformer_engine(trainer.precision == "bf16"):
        settings.apply_rope_fusion = False
        return
    settings.bias_dropout_fusion = True
    is_plain_rope = not (settings.rotary_interleaved or settings.multi_latent_attention)
    if settings.position_embedding_type == "rope" and is_plain_rope:
        settings.apply_rope_fusion = True
    is_plain_glu = settings.gated_linear_unit and not (
        settings.activation_func_clamp_value or settings.glu_linear_offset
    )
    if settings.activation_func is torch.nn.functional.silu and is_plain_glu:
        settings.bias_activation_fusion = True


def start(config: Config, recipe: Recipe) -> Start:
    fit_to_teacher(config)
    if source := hub_source(config):
        result = _from_hub(config, recipe, source)
    elif config.model.source and (checkpoint := nemo_checkpoint(Path(config.model.source))):
        result = _from_checkpoint(config, recipe, checkpoint)
    else:
        result = _from_scratch(config, recipe)
    settings = result.model.config
    fdl.assign(settings, hidden_dropout=config.model.dropout, attention_dropout=config.model.dropout)
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    fdl.assign(settings, **(recompute if config.model.recompute else dict.fromkeys(recompute)))
    if config.parallel.vp > 1:  # on two pipeline ranks, it would swap hidden states and their gradients
        settings.batch_p2p_comm = False
    if recipe.varying_lengths:  # Megatron refuses them with its default dispatcher, experts or not
        fdl.assign(settings, variable_seq_lengths=True, moe_token_dispatcher_type="alltoall")
    if not recipe.encoder:
        fdl.assign(settings, data_step_fn=data_step, forward_step_fn=gpt_forward)
        _choose_fusions(settings, config)
    if recipe.embeds and not source:
        settings.embedder = chosen_embedder(config, lambda: Embedder.of(settings.embedder), settings.seq_length)
    fdl.assign(settings, **recipe.model_settings(config))
    return result._replace(model=_with_our_layers(result.model, config.model.lora, recipe.scores))
