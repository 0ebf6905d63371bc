"""Runs a trainer's parallel model over a dataset, outside the training loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from nemo import lightning as nl
from nemo.collections import llm
from torch import Tensor

from nemo_distloss._console import progress
from nemo_distloss.distributed.collectives import all_gather, from_last_rank
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.megatron.step.runner import run_inference
from nemo_distloss.nemo.callback import loss_callback


@torch.no_grad()
def predict(
    trainer: nl.Trainer,
    samples: Sequence[int],
    result: Callable[[Batch, Any], Tensor],
    title: str,
    sample: Callable[[int], Any] | None = None,
) -> Tensor:
    """``result(batch, output)`` for these samples of the trainer's data, as ``[samples, values]`` on every rank.

    ``sample`` replaces the data's own way to get one.
    """
    data = trainer.datamodule
    sample = sample or data.sample
    chunks = list(trainer.strategy.megatron_parallel)
    loss = loss_callback(trainer)
    group = loss.groups.dp

    def forward(batches: Iterator[Batch], chunk: llm.GPTModel) -> tuple[Batch, Any]:
        batch = chunk.data_step(batches)
        with loss.head.installed(chunk, loss.vocabulary_of(chunk, trainer.lightning_module)):
            return batch, chunk.forward_step(batch)

    def collect(batch: Batch, output: Any) -> Tensor:
        return result(batch, output).reshape(data.micro_batch_size, -1)

    results = []
    for start in progress(range(0, len(samples), data.global_batch_size), title):
        step = torch.arange(start, start + data.global_batch_size).remainder(len(samples))  # the last one wraps
        ours = step.view(size_of(group), -1, data.micro_batch_size)[rank_in(group)].tolist()
        batches = [MicroBatch(data.collate([sample(samples[i]) for i in part]), loss.groups) for part in ours]
        if parts := run_inference(chunks, batches, (data.micro_batch_size, data.seq_length), forward, collect):
            results.append(all_gather(torch.cat(parts), group).cpu())
    return from_last_rank(torch.cat(results)[: len(samples)] if results else torch.empty(0), loss.groups.pp)
