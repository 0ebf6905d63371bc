"""What a model's output layer computes, and whether the fused head can compute it instead."""

from collections.abc import Callable

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig

from nemo_distloss.megatron.stacks.model import forward_takes

UNDER_FSDP = "FSDP frees the weight after the layer"
# By name, because this package does not import NeMo.
_GEMMA2_LAYER = "nemo.collections.llm.gpt.model.gemma2.Gemma2OutputLayer"
_NEMO_BERT_FORWARD = "nemo.collections.llm.bert.model.base.MCoreBertModelWrapperWithPostLNSupport.forward"


def _name(member: Callable[..., object]) -> str:
    return f"{member.__module__}.{member.__qualname__}"


def _is_gemma2(layer: ColumnParallelLinear) -> bool:
    """NeMo mixes its class in by making an empty subclass of it, and gives that the plain layer's name."""
    classes = type(layer).__mro__
    added = classes[: classes.index(ColumnParallelLinear)] if ColumnParallelLinear in classes else ()
    return [_name(kind) for kind in added if "forward" in vars(kind)] == [_GEMMA2_LAYER]


def softcap_of(layer: ColumnParallelLinear) -> float | None:
    """The cap that the layer puts on its logits."""
    return (layer.config.final_logit_softcapping or None) if _is_gemma2(layer) else None


def masks_padding(model: LanguageModule) -> bool:
    """NeMo's BERT writes ``-inf`` past its tokenizer's vocabulary. That is all that it does with the logits."""
    return _name(type(model).forward) == _NEMO_BERT_FORWARD and bool(model.tokenizer)


def output_scale(model: LanguageModule) -> float:
    """What muP multiplies the logits by."""
    return model.config.mup_output_mult if getattr(model.config, "use_mup", False) else 1.0


def is_known_model(model: LanguageModule) -> bool:
    """Whether we know what it does between its last layer and its loss."""
    steps = [_name(getattr(type(model), name)) for name in ("forward", "_postprocess") if hasattr(model, name)]
    return all(step.startswith(("megatron.core.", "nemo_distloss.", _NEMO_BERT_FORWARD)) for step in steps)


def takes_output_processor(model: LanguageModule) -> bool:
    is_replaced = "forward" in vars(model) or "_postprocess" in vars(model)
    return forward_takes(model, "output_processor") and is_known_model(model) and not is_replaced


def obstacle_in_config(config: TransformerConfig) -> str | None:
    if config.defer_embedding_wgrad_compute:
        return "weight gradients are deferred (defer_embedding_wgrad_compute)"
    if getattr(config, "batch_invariant_mode", False):
        return "the layer's GEMM must be Megatron's (batch_invariant_mode)"
    return None


def obstacle_to_fusing(model: LanguageModule, has_processor: bool) -> str | None:
    """Why the output layer cannot be skipped, if anything stands in the way."""
    layer = model.output_layer
    is_known_layer = type(layer) is ColumnParallelLinear or _is_gemma2(layer)
    scales_hidden = has_processor and is_known_layer and layer.bias is None and not _is_gemma2(layer)
    obstacles = {
        f"the output layer is adapted or subclassed ({type(layer).__name__})": not is_known_layer,
        "the output layer's forward is hooked or replaced": layer._forward_hooks or "forward" in vars(layer),
        f"{type(model).__name__} has its own forward, which may use the logits": not is_known_model(model),
        "the model scales its logits itself (use_mup)": output_scale(model) != 1 and not scales_hidden,
    }
    return next((reason for reason, present in obstacles.items() if present), obstacle_in_config(model.config))
