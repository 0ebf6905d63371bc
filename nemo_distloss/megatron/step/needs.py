"""Which tokens a step needs, and whether its loss allows it to be cut anew."""

from collections.abc import Iterable, Sequence

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from torch import Tensor, nn

from nemo_distloss.distributed.collectives import gather_objects
from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import MicroBatch, required
from nemo_distloss.losses.loss import Loss, declared_head_use
from nemo_distloss.megatron.batch.examples import Examples
from nemo_distloss.megatron.batch.packer import Packer
from nemo_distloss.megatron.moe.settings import loss_weights, routes_by_statistics, trains_on_statistics
from nemo_distloss.megatron.stacks.model import MODELS_TAKE_PADDING
from nemo_distloss.megatron.step.recut import Needs, Recut
from nemo_distloss.vocab.geometry import IGNORE_INDEX


def _with_real_tokens(needs: Needs, batch: MicroBatch) -> Needs:
    """For a model that keeps statistics of all its tokens but padding."""
    padding = batch.get("padding_mask")
    is_real = torch.ones_like(needs.read) if padding is None else padding == 0
    return Needs(needs.read | is_real, needs.trained | is_real)


def needs_of_inference(config: TransformerConfig, batch: MicroBatch) -> Needs:
    is_scored = required(batch, "labels") != IGNORE_INDEX
    if batch.get("loss_mask") is not None:
        is_scored &= batch["loss_mask"] != 0
    needs = Needs(is_scored, is_scored)
    return _with_real_tokens(needs, batch) if routes_by_statistics(config) else needs


def _with_a_value(loss: Loss, batch: MicroBatch) -> Tensor:
    """Where a per-token field of the loss is not at its padding value, as a reward on a masked last token is not."""
    found = torch.zeros_like(required(batch, "tokens"), dtype=torch.bool)
    for key in {*loss.batch_keys, *loss.batch_fields} - {"labels", "loss_mask"}:
        field = batch.field(key)
        value = batch.get(key) if field is not None and field.may_be_per_token else None
        if field is not None and isinstance(value, Tensor) and value.shape[:2] == found.shape:
            found |= (value != field.padding).reshape(*found.shape, -1).any(-1)
    return found


def needs_of_training(loss: Loss, config: TransformerConfig, batch: MicroBatch) -> Needs:
    """A loss without a ``head_use`` might read any token."""
    if (use := declared_head_use(loss)) is None:
        every = torch.ones_like(required(batch, "tokens"), dtype=torch.bool)
        return Needs(every, every)
    read = use.weights(batch) != 0
    if not use.masks_fields:
        read = read | _with_a_value(loss, batch)
    trained = None if use.trained is None else use.trained(loss, batch)
    needs = Needs(read, read if trained is None else trained != 0)
    if getattr(config, "mtp_num_layers", None) and loss.mtp_weight != 0:
        is_scored = token_weights(batch) != 0
        needs = Needs(needs.read | is_scored, needs.trained | is_scored)
    has_statistics = trains_on_statistics(config) or getattr(config, "dsa_indexer_loss_coeff", None)
    return _with_real_tokens(needs, batch) if has_statistics else needs


def check_megatrons_experts(chunks: Sequence[nn.Module], packer: Packer) -> None:
    """Unlike ours, Megatron's own MoE layers cannot be told of every row that a new cut makes."""
    if not any(isinstance(module, BaseMoELayer) for chunk in chunks for module in chunk.modules()):
        return
    problem = "max_tokens does not go with Megatron's own MoE layers here, so use moe_spec()"
    if "seq_aux_loss" in loss_weights(packer.config):
        raise ValueError(f"{problem}: their seq_aux_loss would take a packed row for one sequence")
    if trains_on_statistics(packer.config) and packer.may_pad and not MODELS_TAKE_PADDING:
        raise ValueError(f"{problem}: before Megatron-Core 0.16, their statistics would count the rows' padding")


def _counts(loss: Loss, batches: Iterable[MicroBatch | None]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for batch in batches:
        for term, count in ({} if batch is None else loss.counts(batch.without_cp())).items():
            if loss.weight(term):
                totals[term] = totals.get(term, 0) + float(count)
    return totals


def _check_same(loss: Loss, before: Sequence[dict[str, float]], after: Sequence[dict[str, float]], advice: str) -> None:
    for term in sorted({term for counts in (*before, *after) for term in counts}):
        old, new = (sum(counts.get(term, 0) for counts in side) for side in (before, after))
        if abs(old - new) > 1e-5 * abs(old):
            raise ValueError(
                f"max_tokens would change {type(loss).__name__}: its term {term!r} counts {old:g} items as the "
                f"sequences were given, and {new:g} once they are regrouped. {advice}"
            )


def check_examples_are_independent(loss: Loss, batch: MicroBatch, packer: Packer) -> None:
    """Two examples must count the same apart as together. Those of a loss on pairs that has not said so do not."""
    examples = Examples.of(batch, loss.sequences_per_example)
    if len(examples) < 2:
        return
    together, *apart = (packer.pack(examples.take(numbers)) for numbers in ([0, 1], [0], [1]))
    advice = (
        "Its counts must hold for packed rows, as with sequence_sums, and leave out masked tokens. "
        "If its examples have several sequences, set its sequences_per_example."
    )
    _check_same(loss, [_counts(loss, [together])], [_counts(loss, apart)], advice)


def check_counts_are_kept(loss: Loss, given: Sequence[MicroBatch], step: Recut, packer: Packer) -> None:
    ours = _counts(loss, given), _counts(loss, [*step.micro_batches, step.left_out])
    before, after = zip(*gather_objects(ours, packer.groups.dp), strict=True)
    _check_same(loss, before, after, "Its counts must hold for packed rows, and leave out masked tokens.")
