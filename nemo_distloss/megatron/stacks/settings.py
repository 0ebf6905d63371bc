"""The settings of a ``TransformerConfig`` under which a step cannot be driven. Each is refused by name."""

from collections.abc import Iterator
from typing import Any

from megatron.core.transformer import TransformerConfig

from nemo_distloss.megatron.stacks.model import RELEASE

_CHANGES_THE_STEP = "it changes the number of micro-batches, or their CP groups, from step to step"
_REPLAYS_THE_STEP = "each step is counted anew, which a CUDA graph of the whole step cannot replay"

#: For each field: the values that are fine, and why the others are not. A release may lack the field.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "sequence_packing_scheduler": ((None,), _CHANGES_THE_STEP),
    "dynamic_context_parallel": ((False,), _CHANGES_THE_STEP),
    "hybrid_context_parallel": ((False,), _CHANGES_THE_STEP),
    "overlap_moe_expert_parallel_comm": ((False,), "its schedule runs a plan of the layers, and not the model"),
    "gtp_weight_remat_size": (
        (None, 1),
        "tensor_parallel_num_weight_shards above TP splits the output weight, and the batch, over further ranks",
    ),
    "num_microbatches_with_partial_activation_checkpoints": ((None,), "Megatron-Core's models cannot be told of it"),
}


def refused_step_settings(config: TransformerConfig) -> Iterator[str]:
    """Each with its reason."""
    for name, (allowed, reason) in REFUSED.items():
        is_unread = name.startswith("num_microbatches_with") and getattr(config, "pipeline_model_parallel_size", 1) == 1
        if (value := getattr(config, name, allowed[0])) not in allowed and not is_unread:
            yield f"{name}={value!r}: {reason}"
    for name in ("cuda_graph_impl", "cuda_graph_scope"):  # a string, or a list of strings or of enums
        if "full_iteration" in str(getattr(config, name, None)):
            yield f"{name}='full_iteration': {_REPLAYS_THE_STEP}"


def check_step_settings(config: TransformerConfig) -> None:
    for setting in refused_step_settings(config):
        raise ValueError(f"nemo_distloss does not implement {setting}")


def cuda_graph_setting(config: TransformerConfig) -> str | None:
    """The field that has the layers captured in CUDA graphs, if one does."""
    if getattr(config, "cuda_graph_impl", "none") != "none":
        return "cuda_graph_impl"
    return next((name for name in ("enable_cuda_graph", "external_cuda_graph") if getattr(config, name, False)), None)


def one_length_setting(config: TransformerConfig) -> str | None:
    """The field under which every micro-batch must have the same length, if there is one."""
    return cuda_graph_setting(config) or ("tp_comm_overlap" if config.tp_comm_overlap else None)


def cuda_graphs_capture_experts(config: TransformerConfig) -> bool:
    """Releases name the captured parts in two fields, by strings or by enums. None stands for the whole layer."""
    setting = cuda_graph_setting(config)
    if setting is None:
        return False
    parts = getattr(config, "cuda_graph_modules", None) or getattr(config, "cuda_graph_scope", None) or ["full"]
    names = {getattr(part, "name", part) for part in ([parts] if isinstance(parts, str) else parts)}
    is_whole_layer = setting == "enable_cuda_graph" or (RELEASE < (0, 17) and getattr(config, setting) == "local")
    return is_whole_layer or not names <= {"attn", "mamba", "mlp"}
