"""Runs a parallel model over micro-batches without training it, and returns something for each of their tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from torch import Tensor, nn

from nemo_distloss._checks import check_positive
from nemo_distloss.distributed.collectives import all_gather, all_reduce, exchange_objects, from_last_rank
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.losses.averaging import counted_only
from nemo_distloss.losses.batch import Batch, Field, MicroBatch, describes_packing, required
from nemo_distloss.losses.tokens.masked_token import MaskedTokenLoss
from nemo_distloss.megatron.batch.forward import gpt_forward
from nemo_distloss.megatron.batch.packer import Packer
from nemo_distloss.megatron.batch.packing import run_as_one_row
from nemo_distloss.megatron.batch.source import IteratorSource
from nemo_distloss.megatron.head.fused_head import FusedHead
from nemo_distloss.megatron.moe.layer import MegatronMoe, moe_layers_of
from nemo_distloss.megatron.stacks.loops import Loop
from nemo_distloss.megatron.stacks.model import groups_of, is_reward_model, language_model
from nemo_distloss.megatron.stacks.vocabulary import settle_vocabulary
from nemo_distloss.megatron.step.context import mtp_terms_for
from nemo_distloss.megatron.step.needs import needs_of_inference
from nemo_distloss.megatron.step.recut import on_the_host, recut
from nemo_distloss.megatron.step.runner import chunks_of, listed, run_inference, shape_for_schedule
from nemo_distloss.moe.router import Routing
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits

_PLACE = "place_in_micro_batch"  # which goes with each token, however the batch is joined, padded and cut
_ORIGIN = "place_in_step"  # times DP, plus the DP rank that the token was given to
#: What log-probs depend on, beside the keys that describe packing.
_FOR_LOG_PROBS = (
    *("tokens", "position_ids", "attention_mask", "packed_seq_params", "padding_mask", "routed_experts"),
    *("labels", "loss_mask", "support_ids"),
)


def _with_logits(model: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    chunks = chunks_of(model)
    if is_reward_model(language_model(chunks[0])):
        raise ValueError("this is a reward model, which gives scores and has no output layer for the vocabulary")
    return chunks


def _in_order(values: Tensor, batch: Batch) -> Tensor:
    """From this CP rank's ``[rows, positions, ...]``, each token's of the batch that the user gave, on the host."""
    group = MicroBatch.of(batch).groups.cp
    values = all_gather(values.flatten(0, 1), group)
    places = all_gather(batch[_PLACE].flatten(), group).cpu()
    padding = int((places < 0).sum())
    return values.cpu()[places.argsort()[padding:]]


def _for_each_token(
    chunks: Sequence[nn.Module],
    batches: Iterable[Batch],
    result: Callable[[Batch, Head], Tensor],
    head: FusedHead,
    vocab_size: int | None = None,
    around_forward: Callable[[nn.Module, Batch], AbstractContextManager[None]] = lambda *_: nullcontext(),
) -> list[Tensor]:
    """Take each batch to the model as training does, and put each token's ``result`` back in the batch's order."""
    batches = listed(batches)
    labels = [required(batch, "labels") for batch in batches]
    if not batches:
        return []
    groups = groups_of(chunks[0])
    shape = shape_for_schedule(chunks[0], batches)
    source = IteratorSource((), {_PLACE: Field("token", padding=-1)}, all_read=True)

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
    found = run_inference(chunks, placed, shape, forward, lambda batch, out: _in_order(result(batch, out), batch))
    found = from_last_rank(found, groups.pp)
    return [values.unflatten(0, like.shape).to(like.device) for values, like in zip(found, labels, strict=True)]


def _with_max_tokens(
    chunks: Sequence[nn.Module],
    batches: Sequence[Batch],
    max_tokens: int,
    run: Callable[[Sequence[Batch]], list[Tensor]],
) -> list[Tensor]:
    """``run`` on a new cut of the step, with each token's number sent back to where it was given. The others are 0."""
    packer = Packer(chunks, {_ORIGIN: Field("token", padding=-1)}, max_tokens)
    group = packer.groups.dp
    ranks = size_of(group)
    labels = [required(batch, "labels") for batch in batches]
    sizes = [like.numel() for like in labels]
    origins = (torch.arange(sum(sizes)) * ranks + rank_in(group)).split(sizes)
    given = []
    for batch, like, origin in zip(batches, labels, origins, strict=True):
        read = {key: value for key, value in batch.items() if key in _FOR_LOG_PROBS or describes_packing(key)}
        given.append(read | {_ORIGIN: origin.view(like.shape)})
    step = recut(on_the_host(given, packer), partial(needs_of_inference, packer.config), 1, packer)
    if step is None:
        return [torch.zeros_like(like, dtype=torch.float32) for like in labels]
    values = torch.cat(run(step.micro_batches), dim=1)[0]
    origin = torch.cat([batch[_ORIGIN] for batch in step.micro_batches], dim=1)[0]
    owners = [(origin >= 0) & (origin % ranks == rank) for rank in range(ranks)]
    sent = [(origin[is_its] // ranks, values[is_its]) for is_its in owners]
    results = values.new_zeros(sum(sizes))
    for places, found in exchange_objects(sent, group, torch.cuda.current_device()):
        results[places] = found
    return [
        part.view(like.shape).to(like.device, copy=True)
        for part, like in zip(results.split(sizes), labels, strict=True)
    ]


def model_log_probs(
    model: nn.Module | Sequence[nn.Module],
    micro_batches: Iterable[Batch],
    *,
    temperature: float = 1.0,
    max_tokens: int | None = None,
    vocab_size: int | None = None,
    fused_head: bool | Literal["auto"] = "auto",
) -> list[Tensor]:
    """For each micro-batch, its labels' log-probs: ``old_log_probs`` from the policy, or those of a reference.

    Each result has the labels' shape, order and device, and is whole on every TP, CP and PP rank. It is 0 where the
    label is -100 or ``loss_mask`` is 0. The model runs in evaluation mode and without gradients, and is left as it was.
    If a batch has ``support_ids``, its log-probs are over those.

    Args:
        model: What Megatron's schedule takes: this stage, or a list of its virtual stages.
        micro_batches: This DP rank's, whole, as ``ForwardStep`` takes them. Every rank of a replica passes them.
        temperature: That of the ``PolicyLoss``.
        max_tokens: Runs each sequence only up to its last unmasked token, packed and shared out over DP as in
            ``forward_backward``. Every DP rank must then make the call.
        vocab_size: As ``ForwardStep`` takes it, and the same as that of the step which trains this model.
        fused_head: As ``ForwardStep`` takes it.
    """
    check_positive("temperature", temperature)

    def log_probs(batch: Batch, head: Head) -> Tensor:
        mask = batch.get("loss_mask")
        labels = batch["labels"] if mask is None else counted_only(batch, mask)
        return head.token_log_probs(labels, temperature=temperature, support=batch.get("support_ids")).log_probs

    head = FusedHead(vocab_size, fused_head)
    chunks = _with_logits(model)
    vocab_size = settle_vocabulary(language_model(chunks[-1]), vocab_size)
    run = partial(_for_each_token, chunks, result=log_probs, head=head, vocab_size=vocab_size)
    return (
        run(micro_batches) if max_tokens is None else _with_max_tokens(chunks, listed(micro_batches), max_tokens, run)
    )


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

    return _for_each_token(_with_logits(model), micro_batches, hidden_states, FusedHead())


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
    chunks = chunks_of(model)
    by_stage: dict[nn.Module, list[Tensor]] = {}
    record = partial(_recording_experts, by_stage)
    places = _for_each_token(chunks, micro_batches, lambda batch, _: batch[_PLACE], FusedHead(), around_forward=record)
    group = groups_of(chunks[0]).pp
    results = []
    for like, *parts in zip(places, *by_stage.values(), strict=True):
        ours = torch.stack(parts).sum(0, dtype=torch.int32).to(torch.cuda.current_device())
        results.append(all_reduce(ours, group).unflatten(0, like.shape).to(like.device))
    return results
