"""Reads a model's settings for multi-token prediction (MTP)."""

from megatron.core.models.common.language_module.language_module import LanguageModule

from nemo_distloss.losses.loss import Loss
from nemo_distloss.losses.tokens.multi_token import MtpTerms
from nemo_distloss.megatron.head.output_layer import is_known_model
from nemo_distloss.megatron.stacks.model import is_hybrid


def mtp_layers_of(core: LanguageModule) -> int:
    """How many MTP layers send their hidden states to this stage's output layer."""
    if core is None or not core.post_process:
        return 0
    layers = getattr(core.config, "mtp_num_layers", None) or 0
    stands_alone = getattr(core.config, "mtp_standalone", False) and not is_hybrid(core)  # on an earlier stage
    return layers if getattr(core, "mtp_process", False) or stands_alone else 0


def obstacle_to_terms(loss: Loss, core: LanguageModule) -> str | None:
    """Why the MTP layers cannot be terms of our loss, if anything stands in the way."""
    config = core.config
    layouts = {getattr(config, name, "zigzag") for name in ("linear_cp_layout", "attention_cp_layout")}
    changes_layout = is_hybrid(core) and config.context_parallel_size > 1 and len(layouts) > 1
    is_trained = loss.mtp_weight != 0
    obstacles = {
        "mtp_kl_loss_weight is set": is_trained and getattr(config, "mtp_kl_loss_weight", None),
        "mtp_grad_scale_func is set": is_trained and getattr(config, "mtp_grad_scale_func", None),
        "linear_cp_layout and attention_cp_layout differ": changes_layout,
        f"{type(core).__name__} has its own forward": not is_known_model(core),
    }
    return next((reason for reason, present in obstacles.items() if present), None)


def mtp_terms(loss: Loss, core: LanguageModule) -> MtpTerms:
    config = core.config
    weight = loss.mtp_weight
    if weight is None:
        weight = config.mtp_loss_scaling_factor * getattr(config, "mtp_ce_loss_weight", 1.0)
    by_main_tokens = config.calculate_per_token_loss and getattr(config, "mtp_normalize_loss_by_main_tokens", False)
    return MtpTerms(mtp_layers_of(core), weight, by_main_tokens)
