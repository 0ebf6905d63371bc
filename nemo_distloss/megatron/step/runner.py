"""Runs micro-batches that every rank holds through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core import parallel_state, pipeline_parallel
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor, nn

from nemo_distloss.losses.batch import Batch, Field, MicroBatch
from nemo_distloss.megatron.batch.nesting import check_may_run
from nemo_distloss.megatron.batch.readers import copied
from nemo_distloss.megatron.batch.slicing import padded_for_cp, tokens_of
from nemo_distloss.megatron.stacks.instances import overridden
from nemo_distloss.megatron.stacks.model import groups_of, language_model
from nemo_distloss.megatron.stacks.pipeline import obstacle_to_exchanging_shapes
from nemo_distloss.megatron.stacks.settings import check_step_settings


def chunks_of(model: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    """This rank's virtual stages, once they are known to be able to run."""
    chunks = list(model) if isinstance(model, Iterable) else [model]
    if not chunks or any(language_model(chunk) is None for chunk in chunks):
        raise TypeError("model must be, or wrap, a Megatron language model, or be a list of its virtual stages")
    check_may_run(chunks[0])
    check_step_settings(language_model(chunks[0]).config)
    return chunks


def listed(batches: Iterable[Batch]) -> Sequence[Batch]:
    if isinstance(batches, Mapping):
        raise TypeError("micro_batches must be a list of batches, got one batch: pass [batch]")
    return batches if isinstance(batches, Sequence) else [copied(MicroBatch(batch)) for batch in batches]


def shape_for_schedule(model: nn.Module, batches: Sequence[Batch]) -> tuple[int, int]:
    """The rows and positions of a micro-batch, which the pipeline stages expect of each other."""
    shapes = {(len(tokens), tokens.shape[1]) for tokens in map(tokens_of, batches)}
    if len(shapes) > 1 and groups_of(model).pp is not None and not language_model(model).config.variable_seq_lengths:
        raise ValueError(f"under pipeline parallelism, micro-batches of {sorted(shapes)} need variable_seq_lengths")
    return max(shapes)


@contextmanager
def sending_shapes_safely(
    chunks: Sequence[nn.Module], batches: Sequence[Batch], fields: Mapping[str, Field], is_for_gpt: bool
) -> Iterator[None]:
    """For a training step. Where the stages cannot tell each other its shapes, it must have one, and they send none."""
    configs = [language_model(chunk).config for chunk in chunks]
    with ExitStack() as stack:
        if obstacle := obstacle_to_exchanging_shapes(configs[0], len(batches)):
            if not is_for_gpt:
                raise ValueError(f"{obstacle}. With a forward of your own, set variable_seq_lengths=False.")
            given = [MicroBatch(batch, groups_of(chunks[0]), fields) for batch in batches]
            padded = [padded_for_cp(batch, configs[0]) for batch in given]
            if len({tokens_of(batch).shape[:2] for batch in given + padded}) > 1:
                raise ValueError(
                    f"{obstacle}. So the micro-batches need one shape, which CP does not have to pad. "
                    "Pad them, or give max_tokens."
                )
            for config in configs:
                stack.enter_context(overridden(config, variable_seq_lengths=False))
        yield


def run_schedule(
    chunks: Sequence[nn.Module],
    batches: Sequence[Batch],
    shape: tuple[int, int],
    forward_step: Callable[[Iterator[Batch], nn.Module], tuple[Any, Callable[[Any], object]]],
    forward_only: bool,
) -> list[Any]:
    """On the last pipeline stage, what the loss function reports for each micro-batch. The others get nothing."""
    sizes: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    if not parallel_state.model_parallel_is_initialized():  # the model has groups of its own
        core = language_model(chunks[0])
        sizes = {"pp_size": core.pg_collection.pp.size(), "vp_size": len(chunks) if len(chunks) > 1 else None}
        groups = {"pg_collection": core.pg_collection}
        groups["p2p_communicator"] = P2PCommunicator(core.pg_collection.pp, core.config)
    return pipeline_parallel.get_forward_backward_func(**sizes)(
        forward_step_func=forward_step,
        data_iterator=[iter(batches) for _ in chunks] if len(chunks) > 1 else iter(batches),
        model=list(chunks) if len(chunks) > 1 else chunks[0],
        num_microbatches=len(batches),
        seq_length=shape[1],
        micro_batch_size=shape[0],
        forward_only=forward_only,
        **groups,
    )


def run_forward(
    chunks: Sequence[nn.Module],
    batches: Sequence[Batch],
    shape: tuple[int, int],
    forward: Callable[[Iterator[Batch], nn.Module], tuple[Batch, Any]],
    collect: Callable[[Batch, Any], Any],
) -> list[Any]:
    """On the last pipeline stage, ``collect(batch, output)`` for each micro-batch. The other stages get nothing.

    Args:
        chunks: This rank's virtual stages.
        shape: The rows and positions of a micro-batch.
        forward: Takes the next batch from the iterator, runs one stage on it, and returns both batch and output.
    """

    def forward_step(remaining: Iterator[Batch], chunk: nn.Module) -> tuple[Any, Callable[[Any], object]]:
        batch, output = forward(remaining, chunk)

        def loss_func(output: Any) -> tuple[Tensor, Any]:
            return torch.zeros((), device=torch.cuda.current_device()), collect(batch, output)

        return output, loss_func

    with torch.no_grad():
        return run_schedule(chunks, batches, shape, forward_step, forward_only=True)


def run_inference(
    chunks: Sequence[nn.Module],
    batches: Sequence[Batch],
    shape: tuple[int, int],
    forward: Callable[[Iterator[Batch], nn.Module], tuple[Batch, Any]],
    collect: Callable[[Batch, Any], Tensor],
) -> list[Tensor]:
    """``run_forward`` in evaluation mode."""
    modes = {module: module.training for chunk in chunks for module in chunk.modules()}
    for chunk in chunks:
        chunk.eval()
    try:
        return run_forward(chunks, batches, shape, forward, collect)
    finally:
        for module, mode in modes.items():
            module.training = mode
