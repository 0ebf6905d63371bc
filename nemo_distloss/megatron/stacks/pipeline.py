"""Where Megatron's interleaved schedule goes wrong in training, as its ranks send both forward and backward."""

from megatron.core.transformer import TransformerConfig

from nemo_distloss.megatron.stacks.model import RELEASE


def _virtual_stages(config: TransformerConfig) -> int:
    return config.virtual_pipeline_model_parallel_size or 1


def swaps_directions(config: TransformerConfig) -> bool:
    """Whether a batched exchange takes what goes forward for what goes backward.

    Two interleaved ranks are each other's next and previous. Older releases send the two directions in one order and
    receive them in the other, and both gloo and NCCL match messages by their order. Shapes are always batched.
    ``overlap_p2p_comm`` exchanges one direction at a time.
    """
    is_ring_of_two = _virtual_stages(config) > 1 and config.pipeline_model_parallel_size == 2
    return RELEASE < (0, 21) and is_ring_of_two and not config.overlap_p2p_comm


def check_pipeline(config: TransformerConfig) -> None:
    """For a training step. Megatron-LM refuses the same, and Megatron-Core and NeMo do not."""
    if swaps_directions(config) and config.batch_p2p_comm:
        raise ValueError(
            "with virtual stages on two pipeline ranks, batch_p2p_comm mixes up hidden states and their gradients. "
            "Set batch_p2p_comm=False in the model's config."
        )


def obstacle_to_exchanging_shapes(config: TransformerConfig, micro_batches: int) -> str | None:
    """Why ``variable_seq_lengths`` would not work in a training step of so many micro-batches."""
    stages = _virtual_stages(config)
    if stages == 1 or not config.variable_seq_lengths or config.overlap_p2p_comm:
        return None
    if swaps_directions(config):
        return "with virtual stages on two pipeline ranks, Megatron-Core before 0.21 swaps the shapes that they send"
    # A rank whose warm-up is exactly the whole step sends its last output while the next waits to send it a shape.
    last_warm_up = (stages - 1) * config.microbatch_group_size_per_vp_stage
    warm_ups = [last_warm_up + 2 * later_ranks for later_ranks in range(1, config.pipeline_model_parallel_size)]
    if stages * micro_batches in warm_ups:
        return f"with virtual stages and only {micro_batches} micro-batches, Megatron's exchange of shapes deadlocks"
    return None
