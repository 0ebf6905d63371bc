"""Puts one of NeMo's ``MegatronStep``s under our count and our head."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from nemo.collections import llm
from nemo.lightning.megatron_parallel import MegatronStep
from nemo.utils.megatron_utils import get_iterator_k_split

from nemo_distloss._storable import storable
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.loss import looks_ahead
from nemo_distloss.megatron.batch.forward import routing
from nemo_distloss.megatron.batch.slicing import this_ranks_part, with_cu_seqlens_argmin
from nemo_distloss.megatron.head.fused_head import FusedHead
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.step.context import StepContext
from nemo_distloss.megatron.step.experts import ExpertCounter
from nemo_distloss.megatron.step.prepare import PreparedStep, prepare_step
from nemo_distloss.nemo.reductions import Reduction
from nemo_distloss.vocab.head import Head

Item: TypeAlias = Batch | tuple[Batch, int, int]  # Lightning adds the index of the batch and of its loader


def batch_of(item: Item) -> Batch:
    return item[0] if isinstance(item, tuple) else item


def _for_the_router(whole: MicroBatch) -> MicroBatch:
    return this_ranks_part(whole, [key for key in ("padding_mask", "routed_experts") if whole.get(key) is not None])


def _routing(chunk: llm.GPTModel, whole: MicroBatch) -> AbstractContextManager[None]:
    """NeMo's own data step and forward step would drop what the batch tells the MoE layers."""
    if whole.get("routed_experts") is None and not getattr(chunk.config, "num_moe_experts", None):
        return nullcontext()
    part = _for_the_router(whole)
    return routing(language_model(chunk), part.get("padding_mask"), part.get("routed_experts"))


class DrivenStep:
    """NeMo runs its own data step and forward step, so our part is wrapped around them."""

    def __init__(self, step: MegatronStep, reduction: Reduction, head: FusedHead, context: StepContext) -> None:
        self._step = step
        self._reduction = reduction
        self._head = head
        self._context = context
        self._prepared: PreparedStep | None = None
        self._nemo_forward_step = step.forward_step_func
        # A model's own post_process cannot tell: NeMo's embedding models switch it off.
        is_last_stage = rank_in(context.groups.pp) == size_of(context.groups.pp) - 1
        self._last_chunk = step.pipeline[-1] if is_last_stage else None

    def start(self) -> None:
        """Take the step's micro-batches to prepare it, and put them back for NeMo."""
        step = self._step
        step.forward_step_func = self._forward_step
        if step.forward_only and not looks_ahead(self._context.loss):
            return
        if step.has_global_batch_sampler:  # one item is the whole step
            items = [next(step.data)]
            micro_batches = get_iterator_k_split(batch_of(items[0]), step.num_microbatches, True)
        else:
            micro_batches = items = [next(step.data) for _ in range(step.num_microbatches)]
        step.data = iter(items)
        wholes = [batch_of(item) for item in micro_batches]
        if not step.forward_only:
            slices = (_for_the_router(self._micro_batch(whole)) for whole in wholes)
            ExpertCounter(step.pipeline).count(slices, partial(self._run_ahead, items, lambda *_: None))
        self._prepared = prepare_step(
            self._context,
            [] if self._last_chunk is None else [partial(self._load, whole) for whole in wholes],
            partial(self._run_ahead, items),
            trains=not step.forward_only,
            counts_rows=self._head.skips_rows,
            gives_hints=type(self._reduction).forward is Reduction.forward,
        )
        self._context = self._prepared.context

    def _micro_batch(self, values: Batch) -> MicroBatch:
        return MicroBatch(values, self._context.groups, self._context.loss.batch_fields)

    def _load(self, whole: Batch, _: Collection[str] = ()) -> MicroBatch:
        """The model's data step may need any key, so none is left out."""
        chunk: llm.GPTModel = self._last_chunk
        prepare = getattr(chunk, "training_data_step", None) or chunk.data_step
        return self._with_lost_keys(prepare(iter([(self._micro_batch(whole), 0, 0)])), whole)

    def _with_lost_keys(self, batch: Batch, whole: Batch) -> MicroBatch:
        """NeMo's data steps blank the keys that they do not know. Put back those that the loss names."""
        loss = self._context.loss
        named = [key for key in (*loss.batch_keys, *loss.batch_fields) if whole.get(key) is not None]
        lost = this_ranks_part(self._micro_batch(whole), [key for key in named if batch.get(key) is None])
        return with_cu_seqlens_argmin(lost.updated(batch).updated(lost), whole)

    def _run_model(self, items: Iterator[Item], chunk: llm.GPTModel) -> tuple[Any, Reduction, list[Head]]:
        item = next(items)
        context = self._context
        copy = self._micro_batch(batch_of(item))  # which the data step may change
        data = iter([(copy, *item[1:]) if isinstance(item, tuple) else copy])
        installed = self._head.installed(chunk, context.vocab_size, takes_mtp=context.mtp is not None)
        with installed as mtp_heads, _routing(chunk, copy):
            output, reduction = self._nemo_forward_step(data, chunk)
        if chunk is self._last_chunk:
            reduction.batch = self._with_lost_keys(reduction.batch, batch_of(item))
        return output, reduction, mtp_heads

    def _forward_step(self, items: Iterator[Item], chunk: llm.GPTModel) -> tuple[Any, Callable[[Any], object]]:
        output, reduction, mtp_heads = self._run_model(items, chunk)
        if chunk is not self._last_chunk:
            return output, reduction
        index = 0
        if self._prepared is not None:
            index, reduction.batch = self._prepared.next_batch(reduction.batch)
        return output, partial(reduction.run_in_step, self._context, index, mtp_heads)

    def _run_ahead(self, items: list[Item], look: Callable[[Batch, Any], None]) -> None:
        def loss_func(batch: Batch, output: Any) -> tuple[torch.Tensor, None]:
            look(batch, output)
            return torch.zeros((), device=torch.cuda.current_device()), None

        def forward_step(remaining: Iterator[Item], chunk: llm.GPTModel) -> tuple[Any, Callable[[Any], object]]:
            output, reduction, _ = self._run_model(remaining, chunk)
            return output, partial(loss_func, reduction.batch)

        dataclasses.replace(self._step, data=iter(items), forward_step_func=forward_step, forward_only=True)()


@storable
def data_step(data_iterator: Iterator[Item]) -> Batch:
    """A ``data_step_fn`` that keeps every key, and can slice packed sequences for CP."""
    return this_ranks_part(MicroBatch.of(batch_of(next(data_iterator))))
