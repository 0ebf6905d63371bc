"""Puts one of NeMo's ``MegatronStep``s under the step driver."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from nemo.collections import llm
from nemo.lightning.megatron_parallel import MegatronStep
from nemo.utils.megatron_utils import get_iterator_k_split

from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.megatron.batch import routing, this_ranks_part, with_boundary_count
from nemo_distloss.megatron.driver import StepDriver
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.megatron.wrappers import language_model
from nemo_distloss.nemo.reductions import Reduction
from nemo_distloss.stored import storable

Item: TypeAlias = Batch | tuple[Batch, int, int]  # Lightning adds the index of the batch and of its loader


def batch_of(item: Item) -> Batch:
    return item[0] if isinstance(item, tuple) else item


def _routing(chunk: llm.GPTModel, whole: MicroBatch) -> AbstractContextManager[None]:
    """NeMo's own data step and forward step would drop what the batch tells the MoE layers."""
    keys = [key for key in ("padding_mask", "routed_experts") if whole.get(key) is not None]
    if "routed_experts" not in keys and not (keys and getattr(chunk.config, "num_moe_experts", None)):
        return nullcontext()
    part = this_ranks_part(whole, keys)
    return routing(language_model(chunk), part.get("padding_mask"), part.get("routed_experts"))


class DrivenStep:
    """NeMo runs its own data step and forward step, so the driver's part is wrapped around them."""

    def __init__(self, step: MegatronStep, reduction: Reduction, head: FusedHead, groups: Groups) -> None:
        self._step = step
        self._reduction = reduction
        self._nemo_forward_step = step.forward_step_func
        # A model's own post_process cannot tell: NeMo's embedding models switch it off.
        is_last_stage = rank_in(groups.pp) == size_of(groups.pp) - 1
        self._last_chunk = step.pipeline[-1] if is_last_stage else None
        self._driver = StepDriver(reduction.objective, head, step.pipeline[-1], step.pipeline[-1].config, groups)

    def start(self) -> None:
        """Draw the step's micro-batches for the driver, and put them back for NeMo."""
        step = self._step
        step.forward_step_func = self._forward_step
        if step.forward_only and not self._driver.looks_ahead:
            return
        if step.has_global_batch_sampler:  # one item is the whole step
            items = [next(step.data)]
            micro_batches = get_iterator_k_split(batch_of(items[0]), step.num_microbatches, True)
        else:
            micro_batches = items = [next(step.data) for _ in range(step.num_microbatches)]
        step.data = iter(items)
        drawn = [] if self._last_chunk is None else [partial(self._load, batch_of(item)) for item in micro_batches]
        is_ours = type(self._reduction).forward.__module__ == Reduction.__module__  # a subclass may scale the loss
        self._driver.start(drawn, partial(self._run_ahead, items), trains=not step.forward_only, foresees=is_ours)

    def _load(self, whole: Batch) -> MicroBatch:
        chunk: llm.GPTModel = self._last_chunk
        prepare = getattr(chunk, "training_data_step", None) or chunk.data_step
        return self._with_lost_keys(prepare(iter([(self._driver.micro_batch(whole), 0, 0)])), whole)

    def _with_lost_keys(self, batch: Batch, whole: Batch) -> MicroBatch:
        """NeMo's data steps blank the keys that they do not know. Put back those that the loss names."""
        loss = self._reduction.objective.loss
        named = [key for key in (*loss.batch_keys, *loss.batch_fields) if whole.get(key) is not None]
        lost = this_ranks_part(self._driver.micro_batch(whole), [key for key in named if batch.get(key) is None])
        return with_boundary_count(lost.updated({**batch, **lost}), whole)

    def _run(self, items: Iterator[Item], chunk: llm.GPTModel) -> tuple[Any, Reduction]:
        item = next(items)
        copy = self._driver.micro_batch(batch_of(item))  # which the data step may change
        data = iter([(copy, *item[1:]) if isinstance(item, tuple) else copy])
        with self._driver.head_on(chunk, copy.depth_heads), _routing(chunk, copy):
            output, reduction = self._nemo_forward_step(data, chunk)
        if chunk is self._last_chunk:
            reduction.batch = self._with_lost_keys(reduction.batch, batch_of(item))
            reduction.batch.depth_heads = copy.depth_heads
        return output, reduction

    def _forward_step(self, items: Iterator[Item], chunk: llm.GPTModel) -> tuple[Any, Reduction]:
        output, reduction = self._run(items, chunk)
        if chunk is self._last_chunk and self._driver.held:
            reduction.batch = self._driver.next_batch(reduction.batch)
        return output, reduction

    def _run_ahead(self, items: list[Item], look: Callable[[Batch, Any], None]) -> None:
        def loss_func(batch: Batch, output: Any) -> tuple[torch.Tensor, None]:
            look(batch, output)
            return torch.zeros((), device=torch.cuda.current_device()), None

        def forward_step(remaining: Iterator[Item], chunk: llm.GPTModel) -> tuple[Any, Callable[[Any], object]]:
            output, reduction = self._run(remaining, chunk)
            return output, partial(loss_func, reduction.batch)

        dataclasses.replace(self._step, data=iter(items), forward_step_func=forward_step, forward_only=True)()


@storable
def data_step(data_iterator: Iterator[Item]) -> Batch:
    """A ``data_step_fn`` that keeps every key, and can slice packed sequences for CP."""
    return this_ranks_part(MicroBatch.of(batch_of(next(data_iterator))))
