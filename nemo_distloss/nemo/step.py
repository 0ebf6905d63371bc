"""Prepares one of NeMo's ``MegatronStep``s to run on our loss."""

from collections.abc import Callable, Iterator
from typing import Any

from megatron.core import parallel_state
from nemo.utils.megatron_utils import get_iterator_k_split

from nemo_distloss.losses.loss import Batch
from nemo_distloss.megatron.batch import this_ranks_part, with_boundary_count
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.nemo.reductions import Reduction
from nemo_distloss.stored import storable


def batch_of(item: Any) -> Batch:
    """Lightning hands over ``(batch, batch index, loader index)``."""
    return item[0] if isinstance(item, tuple) and len(item) == 3 else item


def _for_the_loss(batch: Batch, item: Any, keys: tuple[str, ...]) -> Batch:
    """NeMo's data steps blank the keys that they do not know. Put back those that the loss names."""
    whole = batch_of(item)
    lost = [key for key in keys if batch.get(key) is None and whole.get(key) is not None]
    if lost:
        shapes = ("tokens", "labels", "input_ids", "cu_seqlens")
        part = this_ranks_part({key: whole[key] for key in (*lost, *shapes) if key in whole})
        batch = {**batch, **{key: part[key] for key in lost}}
    return with_boundary_count(batch, whole)


def _on_last_stage() -> bool:
    """The model's ``post_process`` cannot tell: NeMo's embedding models switch it off."""
    return parallel_state.is_pipeline_last_stage(ignore_virtual=True)


def count_step(step: Any, reduction: Reduction, head: FusedHead) -> None:
    """Draw the step's micro-batches, count them as the loss will see them, and put them back."""
    if step.has_global_batch_sampler:  # one item is the whole step
        items = [next(step.data)]
        micro_batches = get_iterator_k_split(batch_of(items[0]), step.num_microbatches, True)
    else:
        micro_batches = items = [next(step.data) for _ in range(step.num_microbatches)]
    step.data = iter(items)
    if not _on_last_stage():
        return
    chunk = step.pipeline[-1]
    prepare = getattr(chunk, "training_data_step", None) or chunk.data_step

    def batches() -> Iterator[Batch]:
        for item in micro_batches:
            batch = prepare(iter([(dict(batch_of(item)), 0, 0)]))  # a copy, which the data step may change
            yield _for_the_loss(batch, item, reduction.objective.loss.batch_keys)

    if type(reduction).forward.__module__ == Reduction.__module__:
        reduction.objective._count_ahead(batches(), chunk.config, head._skips_rows)
    else:  # a subclass may change the batch, or scale the loss
        reduction.objective.count(batches(), chunk.config)


def with_head(forward_step: Callable[..., Any], head: FusedHead) -> Callable[..., Any]:
    """NeMo's forward step, giving the loss our head and every key that it names."""

    def run(data_iterator: Iterator[Any], chunk: Any) -> tuple[Any, Any]:
        item = next(data_iterator)
        whole = dict(batch_of(item))
        with head.on(chunk):
            output, reduction = forward_step(iter([item]), chunk)
        if _on_last_stage():
            reduction.batch = _for_the_loss(reduction.batch, whole, reduction.objective.loss.batch_keys)
        return output, reduction

    return run


@storable
def data_step(data_iterator: Iterator[Any]) -> Batch:
    """A ``data_step_fn`` that keeps every key, and can slice packed sequences for CP."""
    return this_ranks_part(batch_of(next(data_iterator)))
