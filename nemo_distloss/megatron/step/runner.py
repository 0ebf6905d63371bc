"""Runs micro-batches through Megatron's pipeline schedule without training the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state, pipeline_parallel
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor, nn

from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron.stacks.model import language_model


@contextmanager
def _evaluating(chunks: Sequence[nn.Module]) -> Iterator[None]:
    modes = {module: module.training for chunk in chunks for module in chunk.modules()}
    for chunk in chunks:
        chunk.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def run_inference(
    chunks: Sequence[nn.Module],
    batches: Sequence[Batch],
    shape: tuple[int, int],
    forward: Callable[[Iterator[Batch], nn.Module], tuple[Batch, Any]],
    collect: Callable[[Batch, Any], Tensor],
) -> list[Tensor]:
    """On the last pipeline stage, ``collect(batch, output)`` for each micro-batch. The other stages get nothing.

    Args:
        chunks: This rank's virtual stages.
        shape: The rows and positions of a micro-batch.
        forward: Takes the next batch from the iterator, runs one stage on it, and returns both batch and output.
    """

    def forward_step(remaining: Iterator[Batch], chunk: nn.Module) -> tuple[Any, Callable[[Any], object]]:
        batch, output = forward(remaining, chunk)

        def loss_func(output: Any) -> tuple[Tensor, Tensor]:
            return torch.zeros((), device=torch.cuda.current_device()), collect(batch, output)

        return output, loss_func

    sizes: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    if not parallel_state.model_parallel_is_initialized():  # the model has groups of its own
        core = language_model(chunks[0])
        sizes = {"pp_size": core.pg_collection.pp.size(), "vp_size": len(chunks) if len(chunks) > 1 else None}
        groups = {"pg_collection": core.pg_collection}
        groups["p2p_communicator"] = P2PCommunicator(core.pg_collection.pp, core.config)
    with _evaluating(chunks):
        return pipeline_parallel.get_forward_backward_func(**sizes)(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in chunks] if len(chunks) > 1 else iter(batches),
            model=list(chunks) if len(chunks) > 1 else chunks[0],
            num_microbatches=len(batches),
            seq_length=shape[1],
            micro_batch_size=shape[0],
            forward_only=True,
            **groups,
        )
