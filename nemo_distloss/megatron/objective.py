"""Divides a loss's sums by their counts, once, and undoes Megatron's own scaling.

With M micro-batches, the schedule and DDP turn what a loss function returns into a gradient like this:

==========================  ===============================  ==================================
the loss function returns   by default                       with ``calculate_per_token_loss``
==========================  ===============================  ==================================
``(value, count, report)``  / count / M / (DP * CP)          / the step's total of the counts
``(value, report)``         / M / DP                         unscaled
==========================  ===============================  ==================================
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from nemo_distloss._checks import check_values
from nemo_distloss._numbers import as_divisor
from nemo_distloss.distributed.collectives import all_gather, all_reduce
from nemo_distloss.distributed.groups import Groups, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.loss import Loss
from nemo_distloss.megatron.batch import with_boundary_count
from nemo_distloss.megatron.instances import call_as_each_step_starts
from nemo_distloss.megatron.uncounted import EqualCounts
from nemo_distloss.megatron.wrappers import MODELS_TAKE_PADDING, groups_of
from nemo_distloss.vocab.linear_head import Forecast, LinearHead

# For each term, [sum, count]. A maximum or minimum stands as if every item had that value.
Report: TypeAlias = dict[str, Tensor]


@dataclass
class _Step:
    """What was counted before the step ran, over all its micro-batches and DP and CP ranks."""

    totals: dict[str, Tensor]
    micro_batches: int
    ranks: int
    uncounted: Tensor  # this rank's counts, less those of the micro-batches that have run
    remaining: int


class Objective:
    """A ``Loss`` as Megatron's loss function.

    Call ``count`` with the step's micro-batches on the last pipeline stage, then give the schedule
    ``partial(objective.loss_func, batch, config=config)``. The step's gradient is then exact in both of
    Megatron's scaling modes.

    Args:
        model: Whose process groups to use. Without one they are those of ``parallel_state``.
    """

    _mtp_is_masked = True

    def __init__(self, loss: Loss, *, model: nn.Module | None = None) -> None:
        if not isinstance(loss, Loss):
            raise TypeError(f"loss must be a nemo_distloss.losses.Loss, got {loss!r}")
        self.loss = loss
        #: The positions of the step that was counted last, over all DP and CP ranks.
        self.tokens = torch.zeros(())
        self._step: _Step | None = None
        self._groups: Groups | None = None  # those of the last micro-batch
        self._model = model
        self._with_depths: Loss | None = None  # set by a step driver that takes over multi-token prediction
        self.equal_counts = EqualCounts()

    @property
    def _formula(self) -> Loss:
        return self._with_depths or self.loss

    def _find_groups(self) -> Groups:
        return Groups.find(needed=("cp", "dp", "dp_cp")) if self._model is None else groups_of(self._model)

    def _micro_batch(self, batch: Batch) -> MicroBatch:
        return with_boundary_count(batch if isinstance(batch, MicroBatch) else MicroBatch(batch, self._find_groups()))

    def _counts(self, batch: Batch, device: torch.device) -> dict[str, Tensor]:
        counts = sorted(self._formula.counts(batch).items())
        return {term: torch.as_tensor(count, device=device, dtype=torch.float64).detach() for term, count in counts}

    def _megatron_takes_mtp_loss(self, config: TransformerConfig) -> bool:
        return bool(getattr(config, "mtp_num_layers", None)) and self._with_depths is None

    def _check_megatrons_mtp_weight(self, config: TransformerConfig) -> None:
        weight = self.loss.mtp_weight
        if self._megatron_takes_mtp_loss(config) and weight not in (None, config.mtp_loss_scaling_factor):
            raise ValueError(
                f"the mtp_weight of {type(self.loss).__name__} is {weight}, but here Megatron adds its own multi-token "
                f"loss, with mtp_loss_scaling_factor={config.mtp_loss_scaling_factor}. Make the two equal."
            )

    def _check_megatrons_mtp_mean(self, tokens: Tensor, ranks: int, config: TransformerConfig) -> None:
        """``tokens`` has this rank's count for each micro-batch."""
        if not self._megatron_takes_mtp_loss(config) or config.calculate_per_token_loss:
            return
        rule = (
            "here Megatron takes the multi-token loss itself, as a mean of means, so it needs calculate_per_token_loss "
            "or micro-batches with equal numbers of unmasked tokens"
        )
        is_even = tokens * len(tokens) * ranks == self.tokens
        check_values(is_even | (not config.mtp_loss_scaling_factor), rule, tokens.tolist)

    def _tokens(self, batch: Batch, config: TransformerConfig) -> Tensor:
        """The count that per-token mode is told.

        Our loss cancels it, but Megatron's auxiliary losses do not: an MoE layer expects to be divided by
        the positions that it routes, and Megatron's own multi-token loss by those of the mask that it was given.
        """
        if self._megatron_takes_mtp_loss(config) and self._mtp_is_masked and batch.get("loss_mask") is not None:
            return (batch["loss_mask"] != 0).sum(dtype=torch.float64)
        if MODELS_TAKE_PADDING and batch.get("padding_mask") is not None:
            return (batch["padding_mask"] == 0).sum(dtype=torch.float64)
        if batch.get("cp_padding") is not None:
            return (~batch["cp_padding"]).sum(dtype=torch.float64)
        for key in ("labels", "tokens", "input_ids", "attention_mask", *batch):
            if isinstance(tensor := batch.get(key), Tensor):
                return tensor.new_full((), tensor.numel(), dtype=torch.float64)
        raise ValueError(f"the batch must hold a tensor, got the keys {list(batch)}")

    def count(self, batches: Iterable[Batch], config: TransformerConfig) -> None:
        """Count this rank's micro-batches of the coming step. One all-reduce over DP and CP."""
        rows: list[Tensor] = []
        terms: list[str] = []
        for batch in map(self._micro_batch, batches):
            tokens = self._tokens(batch, config)
            counts = self._counts(batch, tokens.device)
            if rows and list(counts) != terms:
                raise ValueError(f"counts must name the same terms for every batch, got {terms} and {list(counts)}")
            terms = list(counts)
            rows.append(torch.stack([*counts.values(), tokens]))
        ours = torch.stack(rows).sum(0)
        group = batch.groups.dp_cp
        *totals, self.tokens = all_reduce(ours, group)
        self._check_megatrons_mtp_mean(torch.stack(rows)[:, -1], size_of(group), config)
        self._step = _Step(
            dict(zip(terms, totals, strict=True)), len(rows), size_of(group), ours[:-1].clone(), len(rows)
        )

    def forget_step(self) -> None:
        """Drop the count of a step that was cut short."""
        self.equal_counts.end_step()
        self._step = None

    def weight_in_backward(self, term: str, config: TransformerConfig) -> Tensor | None:
        """The gradient that the term's sum will get in the step that was just counted, if it gets one."""
        if self._step is None or not self._formula.weight(term):
            return None
        undone = self.tokens if getattr(config, "calculate_per_token_loss", False) else self._step.ranks
        weight = self._formula.weight(term) * undone / as_divisor(self._step.totals[term])
        scale_loss = getattr(config, "grad_scale_func", None)
        return weight if scale_loss is None else scale_loss(weight).reshape(())

    def absent_terms(self) -> list[str]:
        """The terms that are only reported, and of which the step that was just counted has nothing. It is a wait."""
        totals = {} if self._step is None else self._step.totals
        counts = torch.stack(list(totals.values())).tolist() if totals else []
        return [term for term, count in zip(totals, counts, strict=True) if not count and not self.weight(term)]

    def weight(self, term: str) -> float:
        return self._formula.weight(term)

    def _evaluate(self, batch: Batch, output: Any) -> tuple[dict[str, Tensor], dict[str, Tensor], Report]:
        """The weighted sums that are trained on, every count, and the report."""
        sums = self._formula.terms(batch, output)
        counts = self._counts(batch, next(iter(sums.values())).device)
        trained = [term for term in counts if self._formula.weight(term)]
        if not trained or not set(trained) <= set(sums) <= set(counts):
            raise ValueError(f"terms gave {sorted(sums)} and counts gave {list(counts)}; they must name the same terms")
        report = {}
        for term in filter(sums.__contains__, counts):
            if sums[term].dim():
                raise ValueError(f"the term {term!r} must be a sum, got a tensor of shape {tuple(sums[term].shape)}")
            total = sums[term].detach().double()
            if term in (*self.loss.maxima, *self.loss.minima):
                if term in trained:
                    raise ValueError(f"the term {term!r} is a maximum or minimum, so its weight must be 0")
                total = torch.where(counts[term] == 0, 0, total * counts[term])
            report[term] = torch.stack([total, counts[term]])
        return {term: self._formula.weight(term) * sums[term] for term in trained}, counts, report

    def loss_func(self, batch: Batch, output: Any, config: TransformerConfig | None = None) -> tuple[Any, ...]:
        """What the schedule needs for one micro-batch, ending in a report of ``{term: [sum, count]}``.

        A step that was not counted needs ``config.calculate_per_token_loss`` and one term, or else micro-batches with
        equal counts. Otherwise its backward pass raises. Such a step ends at ``reduce``, when an optimizer
        steps, or when the schedule starts another on ``model``.
        """
        step = self._step
        batch = self._micro_batch(batch)
        self._groups = batch.groups
        self._check_megatrons_mtp_weight(config)
        with _forecasting(output, batch):
            sums, counts, report = self._evaluate(batch, output)
        per_token = getattr(config, "calculate_per_token_loss", False)
        if step is None:
            return (*self._uncounted(batch, sums, counts, config), report)
        step.remaining -= 1
        step.uncounted -= torch.stack(list(counts.values()))
        if not step.remaining:
            self._step = None
            rule = (
                "the batches must not change between being counted and reaching the loss: the counts must differ by 0"
            )
            check_values(step.uncounted.abs() < 1e-6, rule, step.uncounted.tolist)
        share = _share(sums, step.totals)
        if per_token:
            return share * self.tokens.to(share.dtype), self._tokens(batch, config).int(), report
        return share * (step.micro_batches * step.ranks), share.new_ones((), dtype=torch.int32), report

    def _uncounted(
        self, batch: MicroBatch, sums: dict[str, Tensor], counts: dict[str, Tensor], config: TransformerConfig
    ) -> tuple[Tensor, ...]:
        per_token = getattr(config, "calculate_per_token_loss", False)
        term = next(iter(sums))
        single = len(sums) == 1
        of_tokens = term == self.loss._token_term
        dense = getattr(config, "num_moe_experts", None) is None  # an MoE layer takes the count to be tokens
        if not any(total.requires_grad for total in sums.values()):  # in validation only the report matters
            return (sums[term],)
        if per_token and single and (dense or of_tokens):
            count = counts[term]
            rule = "without DistLoss or ForwardStep, a micro-batch's count must be a whole number"
            check_values((count - count.round()).abs() < 1e-6, rule, count.item)
            return sums[term], count.round().int()
        if self._model is not None:
            call_as_each_step_starts(self._model, self.equal_counts.end_step)
        tokens = self._tokens(batch, config)
        totals = all_reduce(torch.stack([*(counts[term] for term in sums), tokens]), batch.groups.dp_cp)
        share = _share(sums, dict(zip(sums, totals[:-1], strict=True)))
        share.register_hook(lambda _: self.equal_counts.check(totals if per_token else totals[:-1]))
        if per_token:
            return share * totals[-1].to(share.dtype), tokens.int()
        if single and of_tokens:  # a sum and its count, as NeMo's own reductions return them
            count = counts[term].round().int()
            return share * size_of(batch.groups.dp_cp) * count.clamp(min=1), count
        return (share * size_of(batch.groups.dp),)

    def merge(self, reports: Sequence[Report]) -> Report:
        """The report of everything that these cover."""
        return {term: self._merge(term, torch.stack([report[term] for report in reports])) for term in reports[0]}

    def _merge(self, term: str, parts: Tensor) -> Tensor:
        if term not in (*self.loss.maxima, *self.loss.minima):
            return parts.sum(0)
        sums, counts = parts.T
        sign = 1 if term in self.loss.maxima else -1
        extreme = sign * torch.where(counts == 0, -torch.inf, sign * sums / counts).max()
        count = counts.sum()
        return torch.stack([torch.where(count == 0, 0, extreme * count), count])

    def reduce(self, reports: Sequence[Report]) -> Report:
        """Merge the reports of this rank's micro-batches, then of all DP and CP ranks, with one all-gather."""
        self.equal_counts.end_step()
        ours = self.merge(reports)
        everyone = all_gather(torch.stack(list(ours.values()))[None], (self._groups or self._find_groups()).dp_cp)
        return {term: self._merge(term, parts) for term, parts in zip(ours, everyone.unbind(1), strict=True)}

    def value(self, totals: Report) -> Tensor:
        """The loss that ``totals``, from ``reduce``, stand for."""
        sums = {term: weight * total[0] for term, total in totals.items() if (weight := self._formula.weight(term))}
        return _share(sums, {term: total[1] for term, total in totals.items()})

    def metrics(self, totals: Report) -> dict[str, float]:
        """The loss, and everything else that it reports. A term that has no item has no mean, and is left out."""
        loss, *means = torch.stack([self.value(totals), *(total[0] / total[1] for total in totals.values())]).tolist()
        counts = torch.stack([total[1] for total in totals.values()]).tolist()
        present = {term for term, count in zip(totals, counts, strict=True) if count}
        reported = self._formula.report(
            {term: mean if term in present else math.nan for term, mean in zip(totals, means, strict=True)}
        )
        if len(present) < len(totals):  # what the report derives from an absent term is NaN too
            reported = {name: value for name, value in reported.items() if name in present or not math.isnan(value)}
        return {**reported, "loss": loss}


@contextmanager
def _forecasting(output: Any, batch: MicroBatch) -> Iterator[None]:
    """Tell the fused heads, for the length of the block. BERT's comes in a dict or a pair."""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    heads = []
    for group, forecast in zip([parts, *([head] for head in batch.depth_heads)], batch.forecasts, strict=False):
        for head in group:
            if isinstance(head, LinearHead):
                head.forecast = forecast
                heads.append(head)
    yield
    for head in heads:
        head.forecast = Forecast()


def _share(sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([value / as_divisor(totals[term]).to(value.dtype) for term, value in sums.items()]).sum()
