"""Runs a parallel model over micro-batches without training it, and returns something for each of their tokens."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from megatron.core import parallel_state, pipeline_parallel
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from torch import Tensor, nn

from nemo_distloss._checks import check_positive
from nemo_distloss.distributed.collectives import all_gather, all_reduce, from_last_rank
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.losses.averaging import counted_only
from nemo_distloss.losses.batch import Batch, Field, MicroBatch, required
from nemo_distloss.losses.masked_token import MaskedTokenLoss
from nemo_distloss.megatron.driver import StepDriver
from nemo_distloss.megatron.forward_step import ForwardStep
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.megatron.loops import Loop
from nemo_distloss.megatron.moe import MegatronMoe, moe_layers_of
from nemo_distloss.megatron.nesting import check_may_run
from nemo_distloss.megatron.reading import copied
from nemo_distloss.megatron.wrappers import groups_of, language_model
from nemo_distloss.moe.router import Routing
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.linear_head import LinearHead

_PLACE = "place_in_micro_batch"  # which goes with each token, however the batch is joined, padded and cut


class _Placed(MaskedTokenLoss):
    """It is never evaluated, and only declares the places."""

    batch_fields: ClassVar = {_PLACE: Field("token", padding=-1)}


def _in_order(values: Tensor, batch: Batch) -> Tensor:
    """From this CP rank's ``[rows, positions, ...]``, each token's of the batch that the user gave, on the host."""
    group = MicroBatch.of(batch).groups.cp
    values = all_gather(values.flatten(0, 1), group)
    places = all_gather(batch[_PLACE].flatten(), group).cpu()
    padding = int((places < 0).sum())
    return values.cpu()[places.argsort()[padding:]]


class _HeadWithoutSoftmax(FusedHead):
    """For results that do not depend on the vocabulary, and so must not settle the model's."""

    def _vocabulary(self, core: nn.Module) -> None:
        return None


class _Collect(ForwardStep):
    """Takes a batch to the model as training does. In place of a loss, it puts each token's result back in order."""

    def __init__(self, result: Callable[[Batch, Head], Tensor], head: FusedHead | None = None) -> None:
        super().__init__(_Placed())
        self._head = head or _HeadWithoutSoftmax()
        self._result = result

    def _follow(self, model: nn.Module) -> None:
        """Nothing is counted, so the model is left without a hook."""

    def _loss_func(self, loop: Loop, core: nn.Module, batch: Batch, output: Any) -> tuple[Any, ...]:
        values = self._result(batch, output)
        return values.new_zeros((), dtype=torch.float32), _in_order(values, batch)


class _Record(_Collect):
    """Every stage keeps its own layers' choices, and zeros for the other layers."""

    def __init__(self) -> None:
        super().__init__(lambda batch, _: batch[_PLACE])
        self.by_stage: dict[nn.Module, list[Tensor]] = {}

    def _run_model(self, driver: StepDriver, model: nn.Module, batch: Batch) -> Any:
        config = driver.config
        rows, positions = batch[_PLACE].shape
        ranks = size_of(driver.groups.tp) if config.sequence_parallel else 1
        shape = (positions // ranks, rows, config.num_layers, config.moe_router_topk)
        choices = batch[_PLACE].new_zeros(shape, dtype=torch.int32)

        def keep(layer: MegatronMoe, _: nn.Module, __: object, routing: Routing) -> None:
            without_padding = routing.choices.masked_fill(routing.choices == config.num_moe_experts, 0)
            choices[:, :, layer.layer_number - 1] = without_padding.unflatten(0, shape[:2])

        if any(isinstance(module, BaseMoELayer) for module in model.modules()) or not config.num_moe_experts:
            raise ValueError("model_routed_experts needs a model whose experts are moe_spec's")
        with ExitStack() as hooks:
            for layer in moe_layers_of(driver.core):
                hooks.enter_context(layer.layer.router.register_forward_hook(partial(keep, layer)))
            output = super()._run_model(driver, model, batch)
        whole = all_gather(choices, driver.groups.tp) if ranks > 1 else choices
        self.by_stage.setdefault(model, []).append(_in_order(whole.transpose(0, 1), batch))
        return output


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


def _run_schedule(step: ForwardStep, chunks: Sequence[nn.Module], batches: Sequence[Batch]) -> list[Tensor]:
    core = language_model(chunks[0])
    ranks = size_of(groups_of(chunks[0]).pp)
    shapes = {tuple(batch["labels"].shape) for batch in batches}
    if len(shapes) > 1 and ranks > 1 and not core.config.variable_seq_lengths:
        raise ValueError(f"under pipeline parallelism, micro-batches of {sorted(shapes)} need variable_seq_lengths")
    sizes: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    if not parallel_state.model_parallel_is_initialized():  # the model has groups of its own
        sizes = {"pp_size": ranks, "vp_size": len(chunks) if len(chunks) > 1 else None}
        groups = {"pg_collection": core.pg_collection}
        groups["p2p_communicator"] = P2PCommunicator(core.pg_collection.pp, core.config)
    rows, length = max(shapes)
    return pipeline_parallel.get_forward_backward_func(**sizes)(
        forward_step_func=step,
        data_iterator=[iter(batches) for _ in chunks] if len(chunks) > 1 else iter(batches),
        model=list(chunks) if len(chunks) > 1 else chunks[0],
        num_microbatches=len(batches),
        seq_length=length,
        micro_batch_size=rows,
        forward_only=True,
        **groups,
    )


def _for_each_token(model: nn.Module | Sequence[nn.Module], batches: Iterable[Batch], step: _Collect) -> list[Tensor]:
    if isinstance(batches, Mapping):
        raise TypeError("micro_batches must be a list of batches, got one batch: pass [batch]")
    chunks = list(model) if isinstance(model, Iterable) else [model]
    if not chunks or any(language_model(chunk) is None for chunk in chunks):
        raise TypeError("model must be, or wrap, a Megatron language model, or be a list of its virtual stages")
    check_may_run(chunks[0])
    if not isinstance(batches, Sequence):
        batches = [copied(MicroBatch(batch)) for batch in batches]
    labels = [required(batch, "labels") for batch in batches]
    if not batches:
        return []
    placed = [
        {**batch, _PLACE: torch.arange(like.numel(), device=like.device).view(like.shape)}
        for batch, like in zip(batches, labels, strict=True)
    ]
    with _evaluating(chunks):
        results = from_last_rank(_run_schedule(step, chunks, placed), groups_of(chunks[0]).pp)
    return [result.unflatten(0, like.shape).to(like.device) for result, like in zip(results, labels, strict=True)]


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

    return _for_each_token(model, micro_batches, _Collect(log_probs, FusedHead(vocab_size, fused_head)))


def model_hidden_states(model: nn.Module | Sequence[nn.Module], micro_batches: Iterable[Batch]) -> list[Tensor]:
    """For each micro-batch, what the output layer is given, as ``[rows, positions, H]``: a ``teacher_hidden``.

    The rest is as in :func:`model_log_probs`. It raises for a model whose output layer the fused head cannot replace.
    """

    def hidden_states(_: Batch, head: Head) -> Tensor:
        if not isinstance(head, LinearHead):
            raise ValueError("model_hidden_states needs the fused head. The warning above says what stands in its way.")
        if head.bias is not None:
            raise ValueError("the output layer has a bias, so its weight and these states would not give the logits")
        return all_gather(head.hidden, head.shard.group, dim=1) if head.sequence_parallel else head.hidden

    return _for_each_token(model, micro_batches, _Collect(hidden_states))


def model_routed_experts(model: nn.Module | Sequence[nn.Module], micro_batches: Iterable[Batch]) -> list[Tensor]:
    """For each micro-batch, the experts that each token chooses, as ``[rows, positions, layers, k]`` in int32.

    Put one in its batch as ``routed_experts``, and the model replays it. Dense layers and padding have zeros. The rest
    is as in :func:`model_log_probs`.
    """
    step = _Record()
    places = _for_each_token(model, micro_batches, step)
    results = []
    for like, *parts in zip(places, *step.by_stage.values(), strict=True):
        group = groups_of(next(iter(step.by_stage))).pp
        ours = torch.stack(parts).sum(0, dtype=torch.int32).to(torch.cuda.current_device())
        results.append(all_reduce(ours, group).unflatten(0, like.shape).to(like.device))
    return results
