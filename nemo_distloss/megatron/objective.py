"""Divides a loss's sums by their counts, once, and undoes Megatron's own scaling.

With M micro-batches, the schedule and DDP turn what a loss function returns into a gradient like this:

==========================  ===============================  ==================================
the loss function returns   by default                       with ``calculate_per_token_loss``
==========================  ===============================  ==================================
``(value, count, report)``  / count / M / (DP * CP)          / the step's total of the counts
``(value, report)``         / M / DP                         unscaled
==========================  ===============================  ==================================
"""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss._numbers import as_divisor
from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.distributed.groups import resolve, size_of
from nemo_distloss.losses.loss import Batch, HeadUse, Loss
from nemo_distloss.megatron.batch import with_boundary_count
from nemo_distloss.megatron.instances import overridden
from nemo_distloss.vocab.linear_head import Forecast, LinearHead

Report: TypeAlias = dict[str, Tensor]  # for each term, [sum, count]


@dataclass
class _Step:
    """What was counted before the step ran, over all its micro-batches and DP and CP ranks."""

    totals: dict[str, Tensor]
    micro_batches: int
    uncounted: Tensor  # this rank's counts, less those of the micro-batches that have run
    remaining: int
    # Only under a step driver, which keeps the micro-batches in order and leaves their scaling to the schedule:
    head_use: HeadUse | None = None
    head_rows: deque[int] = field(default_factory=deque)  # for each micro-batch that is still to run


class Objective:
    """A ``Loss`` as Megatron's loss function.

    Call ``count`` with the step's micro-batches on the last pipeline stage, then give the schedule
    ``partial(objective.loss_func, batch, config=config)``. The step's gradient is then exact in both of
    Megatron's scaling modes.
    """

    _mtp_is_masked = True

    def __init__(self, loss: Loss) -> None:
        if not isinstance(loss, Loss):
            raise TypeError(f"loss must be a nemo_distloss.losses.Loss, got {loss!r}")
        self.loss = loss
        #: The positions of the step that was counted last, over all DP and CP ranks.
        self.tokens = torch.zeros(())
        self._step: _Step | None = None
        self._warned = False

    def _counts(self, batch: Batch, device: torch.device) -> dict[str, Tensor]:
        counts = sorted(self.loss.counts(batch).items())
        return {term: torch.as_tensor(count, device=device, dtype=torch.float64).detach() for term, count in counts}

    def _tokens(self, batch: Batch, config: Any) -> Tensor:
        """The count that per-token mode is told.

        Our loss cancels it, but Megatron's auxiliary losses do not: an MoE layer expects to be divided by
        every position, and multi-token prediction by those of the mask that it was given.
        """
        if self._mtp_is_masked and getattr(config, "mtp_num_layers", None) and batch.get("loss_mask") is not None:
            return (batch["loss_mask"] != 0).sum(dtype=torch.float64)
        for key in ("labels", "tokens", "input_ids", "attention_mask", *batch):
            if isinstance(tensor := batch.get(key), Tensor):
                return tensor.new_full((), tensor.numel(), dtype=torch.float64)
        raise ValueError(f"the batch must hold a tensor, got the keys {list(batch)}")

    def count(self, batches: Iterable[Batch], config: Any) -> None:
        """Count this rank's micro-batches of the coming step. One all-reduce over DP and CP."""
        rows: list[Tensor] = []
        terms: list[str] = []
        for batch in map(with_boundary_count, batches):
            tokens = self._tokens(batch, config)
            counts = self._counts(batch, tokens.device)
            if rows and list(counts) != terms:
                raise ValueError(f"counts must name the same terms for every batch, got {terms} and {list(counts)}")
            terms = list(counts)
            rows.append(torch.stack([*counts.values(), tokens]))
        ours = torch.stack(rows).sum(0)
        *totals, self.tokens = all_reduce(ours, resolve("auto", "dp_cp"))
        self._step = _Step(dict(zip(terms, totals, strict=True)), len(rows), ours[:-1].clone(), len(rows))

    def _count_ahead(self, batches: Iterable[Batch], config: Any, find_rows: bool) -> None:
        """``count``, for a step driver. The fused head then learns its rows and its weight before it runs.

        With ``find_rows`` the host waits for the device here, once a step, instead of at every use of the head.
        """
        use = getattr(self.loss.terms, "head_use", None)
        rows = []

        def noting_rows() -> Iterator[Batch]:
            for batch in batches:
                yield batch
                if use is not None and find_rows:
                    rows.append(use.weights(batch).count_nonzero())

        self.count(noting_rows(), config)
        assert self._step is not None
        self._step.head_use = use
        if rows:
            self._step.head_rows.extend(torch.stack(rows).tolist())

    def _forecast(self, step: _Step, use: HeadUse, config: Any) -> Forecast:
        rows = step.head_rows.popleft() if step.head_rows else None
        if use.term is None or not self.loss.weight(use.term):
            return Forecast(rows)
        per_token = getattr(config, "calculate_per_token_loss", False)
        undone = self.tokens if per_token else size_of(resolve("auto", "dp_cp"))
        weight = self.loss.weight(use.term) * undone / as_divisor(step.totals[use.term])
        scale_loss = getattr(config, "grad_scale_func", None)
        return Forecast(rows, weight if scale_loss is None else scale_loss(weight).reshape(()))

    def _evaluate(self, batch: Batch, output: Any) -> tuple[dict[str, Tensor], dict[str, Tensor], Report]:
        """The weighted sums that are trained on, every count, and the report."""
        sums = self.loss.terms(batch, output)
        counts = self._counts(batch, next(iter(sums.values())).device)
        trained = [term for term in counts if self.loss.weight(term)]
        if not trained or not set(trained) <= set(sums) <= set(counts):
            raise ValueError(f"terms gave {sorted(sums)} and counts gave {list(counts)}; they must name the same terms")
        for term, value in sums.items():
            if value.dim():
                raise ValueError(f"the term {term!r} must be a sum, got a tensor of shape {tuple(value.shape)}")
        report = {term: torch.stack([sums[term].detach().double(), counts[term]]) for term in counts if term in sums}
        return {term: self.loss.weight(term) * sums[term] for term in trained}, counts, report

    def loss_func(self, batch: Batch, output: Any, config: Any = None) -> tuple[Any, ...]:
        """What the schedule needs for one micro-batch, ending in a report of ``{term: [sum, count]}``.

        In a step that was not counted, the gradient is exact only with ``config.calculate_per_token_loss``
        and one term. Otherwise one warning says so.
        """
        step = self._step
        forecast = self._forecast(step, step.head_use, config) if step and step.head_use else Forecast()
        with _forecasting(output, forecast):
            sums, counts, report = self._evaluate(with_boundary_count(batch), output)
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
        ranks = size_of(resolve("auto", "dp_cp"))
        return share * (step.micro_batches * ranks), share.new_ones((), dtype=torch.int32), report

    def _uncounted(
        self, batch: Batch, sums: dict[str, Tensor], counts: dict[str, Tensor], config: Any
    ) -> tuple[Tensor, ...]:
        per_token, term = getattr(config, "calculate_per_token_loss", False), next(iter(sums))
        single, of_tokens = len(sums) == 1, term == self.loss._token_term
        dense = getattr(config, "num_moe_experts", None) is None  # an MoE layer takes the count to be tokens
        exact = per_token and single and (dense or of_tokens)
        if not exact and not self._warned and sums[term].requires_grad:
            self._warned = True
            warnings.warn(
                f"{type(self.loss).__name__} trains on a mean of micro-batch means, which depends on the layout if "
                "they hold different counts. Add the DistLoss callback (without NeMo: ForwardStep) to make it exact.",
                stacklevel=2,
            )
        if exact or (single and of_tokens):
            count = counts[term]
            rule = "without DistLoss or ForwardStep, a micro-batch's count must be a whole number"
            if sums[term].requires_grad:  # in validation only the report matters
                check_values((count - count.round()).abs() < 1e-6, rule, count.item)
            return sums[term], count.round().int()
        group = resolve("auto", "dp_cp")
        totals = all_reduce(torch.stack(list(counts.values())), group)
        share = _share(sums, dict(zip(counts, totals, strict=True)))
        if not per_token:
            return (share * size_of(resolve("auto", "dp")),)
        tokens = self._tokens(batch, config)
        return share * all_reduce(tokens, group).to(share.dtype), tokens.int()

    def reduce(self, reports: Sequence[Report]) -> Report:
        """Add up the reports of this rank's micro-batches, then of all DP and CP ranks, with one all-reduce."""
        terms = list(reports[0])
        ours = torch.stack([torch.stack([report[term] for term in terms]) for report in reports]).sum(0)
        return dict(zip(terms, all_reduce(ours, resolve("auto", "dp_cp")), strict=True))

    def value(self, totals: Report) -> Tensor:
        """The loss that ``totals``, from ``reduce``, stand for."""
        sums = {term: weight * total[0] for term, total in totals.items() if (weight := self.loss.weight(term))}
        return _share(sums, {term: total[1] for term, total in totals.items()})

    def metrics(self, totals: Report) -> dict[str, float]:
        """The loss, and everything else that it reports."""
        means = {term: total[0] / as_divisor(total[1]) for term, total in totals.items()}
        loss, *values = torch.stack([self.value(totals), *means.values()]).tolist()
        return {**self.loss.report(dict(zip(means, values, strict=True))), "loss": loss}


@contextmanager
def _forecasting(output: Any, forecast: Forecast) -> Iterator[None]:
    """Tell the fused head in a model's output, for the length of the block. BERT's comes in a dict or a pair."""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    with ExitStack() as stack:
        for part in parts:
            if isinstance(part, LinearHead):
                stack.enter_context(overridden(part, "forecast", forecast))
        yield


def _share(sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([value / as_divisor(totals[term]).to(value.dtype) for term, value in sums.items()]).sum()
