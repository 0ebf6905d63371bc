"""Runs a parallel model over micro-batches without training it, and returns something for each of their tokens."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from torch import Tensor, nn

from nemo_distloss._checks import check_positive
from nemo_distloss.distributed.collectives import all_gather, all_reduce, from_last_rank
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.losses.averaging import counted_only
from nemo_distloss.losses.batch import Batch, Field, MicroBatch, required
from nemo_distloss.losses.tokens.masked_token import MaskedTokenLoss
from nemo_distloss.megatron.batch.forward import gpt_forward
from nemo_distloss.megatron.batch.nesting import check_may_run
from nemo_distloss.megatron.batch.packing import run_as_one_row
from nemo_distloss.megatron.batch.readers import copied
from nemo_distloss.megatron.batch.source import IteratorSource
from nemo_distloss.megatron.head.fused_head import FusedHead
from nemo_distloss.megatron.moe.layer import MegatronMoe, moe_layers_of
from nemo_distloss.megatron.stacks.loops import Loop
from nemo_distloss.megatron.stacks.model import groups_of, language_model
from nemo_distloss.megatron.stacks.settings import check_step_settings
from nemo_distloss.megatron.stacks.vocabulary import settle_vocabulary
from nemo_distloss.megatron.step.context import mtp_terms_for
from nemo_distloss.megatron.step.runner import run_inference
from nemo_distloss.moe.router import Routing
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits

_PLACE = "place_in_micro_batch"  # which goes with each token, however the batch is joined, padded and cut


def _in_order(values: Tensor, batch: Batch) -> Tensor:
    """From this CP rank's ``[rows, positions, ...]``, each token's of the batch that the user gave, on the host."""
    group = MicroBatch.of(batch).groups.cp
    values = all_gather(values.flatten(0, 1), group)
    places = all_gather(batch[_PLACE].flatten(), group).cpu()
    padding = int((places < 0).sum())
    return values.cpu()[places.argsort()[padding:]]


def _chunks_of(model: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    chunks = list(model) if isinstance(model, Iterable) else [model]
    if not chunks or any(language_model(chunk) is None for chunk in chunks):
        raise TypeError("model must be, or wrap, a Megatron language model, or be a list of its virtual stages")
    check_may_run(chunks[0])
    check_step_settings(language_model(chunks[0]).config)
    return chunks


def _for_each_token(
    chunks: Sequence[nn.Module],
    batches: Iterable[Batch],
    result: Callable[[Batch, Head], Tensor],
    head: FusedHead,
    vocab_size: int | None = None,
    around_forward: Callable[[nn.Module, Batch], AbstractContextManager[None]] = lambda *_: nullcontext(),
) -> list[Tensor]:
    """Take each batch to the model as training does, and put each token's ``result`` back in the batch's order."""
    if isinstance(batches, Mapping):
        raise TypeError("micro_batches must be a list of batches, got one batch: pass [batch]")
    if not isinstance(batches, Sequence):
        batches = [copied(MicroBatch(batch)) for batch in batches]
    labels = [required(batch, "labels") for batch in batches]
    if not batches:
        return []
    groups = groups_of(chunks[0])
    shapes = {(len(like), like.shape[1]) for like in labels}
    if len(shapes) > 1 and groups.pp is not None and not language_model(chunks[0]).config.variable_seq_lengths:
        raise ValueError(f"under pipeline parallelism, micro-batches of {sorted(shapes)} need variable_seq_lengths")
    source = IteratorSource((), {_PLACE: Field("token", padding=-1)})

    def forward(remaining: Iterator[Batch], chunk: nn.Module) -> tuple[Batch, Any]:
        core = language_model(chunk)
        batch = source.load(remaining, core, groups, Loop())
        skips_mtp_loss = mtp_terms_for(MaskedTokenLoss(), head, chunk) is not None
        with around_forward(chunk, batch), head.installed(chunk, vocab_size, skips_mtp_loss):
            return batch, run_as_one_row(core, batch, partial(gpt_forward, chunk, batch))

    placed = [
        {**batch, _PLACE: torch.arange(like.numel(), device=like.device).view(like.shape)}
        for batch, like in zip(batches, labels, strict=True)
    ]
    found = run_inference(chunks, placed, max(shapes), forward, lambda batch, out: _in_order(result(batch, out), batch))
    found = from_last_rank(found, groups.pp)
    return [values.unflatten(0, like.shape).to(like.device) for values, like in zip(found, labels, strict=True)]


def model_log_probs(
    model: nn.Module | Sequence[nn.Module],
    micro_batches: Iterable[Batch],
    *,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    fused_head: bool | Literal["auto"] = "auto",
) -> list[Tensor]:
    """For each micro-batch, its labels' log-probs: ``old_log_probs`` from the policy, or those of a reference.

    Each result has the labels' shape, order and device, and is whole on every TP, CP and PP rank. It is 0 where the
    label is -100 or ``loss_mask`` is 0. The model runs in evaluation mode and without gradients, and is left as it was.

    Args:
        model: What Megatron's schedule takes: this stage, or a list of its virtual stages.
        micro_batches: This DP rank's, whole, as ``ForwardStep`` takes them. Every rank of a replica passes them.
        temperature: That of the ``PolicyLoss``.
        vocab_size: As ``ForwardStep`` takes it, and the same as that of the step which trains this model.
        fused_head: As ``ForwardStep`` takes it.
    """
    check_positive("temperature", temperature)

    def log_probs(batch: Batch, head: Head) -> Tensor:
        mask = batch.get("loss_mask")
        labels = batch["labels"] if mask is None else counted_only(batch, mask)
        return head.token_log_probs(labels, temperature=temperature).log_probs

    head = FusedHead(vocab_size, fused_head)
    chunks = _chunks_of(model)
    vocab_size = settle_vocabulary(language_model(chunks[-1]), vocab_size)
    return _for_each_token(chunks, micro_batches, log_probs, head, vocab_size)


def model_hidden_states(model: nn.Module | Sequence[nn.Module], micro_batches: Iterable[Batch]) -> list[Tensor]:
    """For each micro-batch, what the output layer is given, as ``[rows, positions, H]``: a ``teacher_hidden``.

    The rest is as in ``model_log_probs``. It raises for a model whose output layer the fused head cannot replace.
    """

    def hidden_states(_: Batch, head: Head) -> Tensor:
        source = head.source
        if not isinstance(source, FusedLogits):
            raise ValueError("model_hidden_states needs the fused head. The warning above says what stands in its way.")
        if source.bias is not None:
            raise ValueError("the output layer has a bias, so its weight and these states would not give the logits")
        return all_gather(head.hidden, head.shard.group, dim=1) if source.sequence_parallel else head.hidden

    return _for_each_token(_chunks_of(model), micro_batches, hidden_states, FusedHead())


@contextmanager
def _recording_experts(by_stage: dict[nn.Module, list[Tensor]], model: nn.Module, batch: Batch) -> Iterator[None]:
    """Every stage keeps its own layers' choices, and zeros for the other layers."""
    core = language_model(model)
    config = core.config
    if any(isinstance(module, BaseMoELayer) for module in model.modules()) or not config.num_moe_experts:
        raise ValueError("model_routed_experts needs a model whose experts are moe_spec's")
    group = MicroBatch.of(batch).groups.tp if config.sequence_parallel else None
    rows, positions = batch[_PLACE].shape
    shape = (positions // size_of(group), rows, config.num_layers, config.moe_router_topk)
    choices = batch[_PLACE].new_zeros(shape, dtype=torch.int32)

    def keep(layer: MegatronMoe, _: nn.Module, __: object, routing: Routing) -> None:
        without_padding = routing.choices.masked_fill(routing.choices == config.num_moe_experts, 0)
        choices[:, :, layer.layer_number - 1] = without_padding.unflatten(0, shape[:2])

    with ExitStack() as hooks:
        for layer in moe_layers_of(core):
            hooks.enter_context(layer.layer.router.register_forward_hook(partial(keep, layer)))
        yield
    by_stage.setdefault(model, []).append(_in_order(all_gather(choices, group).transpose(0, 1), batch))


def model_routed_experts(model: nn.Module | Sequence[nn.Module], micro_batches: Iterable[Batch]) -> list[Tensor]:
    """For each micro-batch, the experts that each token chooses, as ``[rows, positions, layers, k]`` in int32.

    Put one in its batch as ``routed_experts``, and the model replays it. Dense layers and padding have zeros. The rest
    is as in ``model_log_probs``.
    """
    chunks = _chunks_of(model)
    by_stage: dict[nn.Module, list[Tensor]] = {}
    record = partial(_recording_experts, by_stage)
    places = _for_each_token(chunks, micro_batches, lambda batch, _: batch[_PLACE], FusedHead(), around_forward=record)
    group = groups_of(chunks[0]).pp
    results = []
    for like, *parts in zip(places, *by_stage.values(), strict=True):
        ours = torch.stack(parts).sum(0, dtype=torch.int32).to(torch.cuda.current_device())
        results.append(all_reduce(ours, group).unflatten(0, like.shape).to(like.device))
    return results
