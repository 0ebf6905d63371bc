"""The settings of a ``TransformerConfig`` under which a step cannot be driven. Each is refused by name."""

from typing import Any

from megatron.core.transformer import TransformerConfig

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


def check_step_settings(config: TransformerConfig) -> None:
    for name, (allowed, reason) in REFUSED.items():
        is_unread = name.startswith("num_microbatches_with") and getattr(config, "pipeline_model_parallel_size", 1) == 1
        if (value := getattr(config, name, allowed[0])) not in allowed and not is_unread:
            raise ValueError(f"nemo_distloss does not implement {name}={value!r}: {reason}")
    for name in ("cuda_graph_impl", "cuda_graph_scope"):  # a string, or a list of strings or of enums
        if "full_iteration" in str(getattr(config, name, None)):
            raise ValueError(f"nemo_distloss does not implement {name}='full_iteration': {_REPLAYS_THE_STEP}")
