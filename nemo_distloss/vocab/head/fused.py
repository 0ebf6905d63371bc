"""The fused head: logits that are held as hidden states and the output layer's weight."""

import copy
import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nemo_distloss._autograd import autocast_dtype, not_compiled
from nemo_distloss._checks import check_float, check_shape, is_dtensor
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.dtensor import local_factors
from nemo_distloss.vocab.formula import SumFormula
from nemo_distloss.vocab.geometry import Shard, Vocab
from nemo_distloss.vocab.head.chunked import sum_in_chunks
from nemo_distloss.vocab.head.columns import logits_at
from nemo_distloss.vocab.head.hidden import HiddenLayout
from nemo_distloss.vocab.head.plan import HeadOptions, Plan, Schedule, Workload, make_plan
from nemo_distloss.vocab.head.schedules import GradientSink, HeadCall, Inputs, run_on_hidden
from nemo_distloss.vocab.head.source import HeadHint, LogitSource, Trained
from nemo_distloss.vocab.ops.row_op import AtLabels, Fields, Request, map_fields
from nemo_distloss.vocab.ops.rows import Rows, TokenOrder, TokenRows
from nemo_distloss.vocab.ops.teacher import FusedTeacher, Teacher
from nemo_distloss.vocab.tiles import Linear


class FusedLogits(LogitSource):
    """``hidden @ weight.T + bias``, made a tile at a time.

    Rows are taken with ``sequence_dim`` outermost, and ``sequence_parallel`` gathers that dimension. Under TP, the
    gradient of ``hidden`` is reduced once, unless that is left to the caller by ``partial_hidden_grad``.
    With ``wide_logits``, the result of a 16-bit GEMM is not rounded to 16 bits. The kernels apply one ``softcap``, so
    a loss that adds a second one runs on what ``unfused`` returns.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        vocab: Vocab | None,
        options: HeadOptions,
        *,
        sequence_dim: int = 0,
        sequence_parallel: bool = False,
        partial_hidden_grad: bool = False,
        wide_logits: bool = False,
        softcap: float | None = None,
        unfused: Callable[[], LogitSource] | None = None,
        name_prefix: str = "",
        new_sink: Callable[[], GradientSink] | None = None,
        report: Callable[[Plan], None] | None = None,
    ) -> None:
        if is_dtensor(weight):
            hidden, weight, bias, vocab, sequence_parallel = local_factors(
                hidden, weight, bias, vocab, sequence_parallel, name_prefix
            )
        self.gemm_dtype = _gemm_dtype(hidden, weight, bias, name_prefix)
        if sequence_parallel and hidden.dim() < sequence_dim + 2:
            raise ValueError(f"sequence_parallel splits dimension {sequence_dim}, but hidden is {hidden.shape}")
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.options = options
        self.sequence_parallel = sequence_parallel
        self.new_sink = new_sink
        self.report = report
        self.softcap = softcap
        self.unfused = unfused
        self.hint = HeadHint()
        self.trained = Trained()
        self.shard = Shard.of(vocab, len(weight))
        group = self.shard.group if sequence_parallel or not partial_hidden_grad else None
        self.layout = HiddenLayout(group, sequence_parallel and group is not None, hidden.dtype)
        self.device = hidden.device
        self.dtype = stat_dtype(self.gemm_dtype)
        self.logit_dtype = self.dtype if wide_logits else self.gemm_dtype
        shape = list(hidden.shape[:-1])
        if sequence_parallel:
            shape[sequence_dim] *= size_of(self.shard.group)
        self.order = TokenOrder(tuple(shape), sequence_dim)

    def with_softcap(self, softcap: float | None) -> tuple[LogitSource, float | None]:
        if softcap is None or self.softcap is None:
            return super().with_softcap(softcap)
        assert self.unfused is not None
        return self.unfused(), softcap

    def with_hint(self, hint: HeadHint) -> LogitSource:
        hinted = copy.copy(self)
        hinted.hint = hint
        return hinted

    def with_schedule(self, schedule: Schedule) -> LogitSource:
        scheduled = copy.copy(self)
        scheduled.options = dataclasses.replace(self.options, schedule=schedule)
        return scheduled

    def trained_at(self, mask: Tensor | None, everywhere: bool) -> LogitSource:
        told = copy.copy(self)
        told.trained = Trained(self.trained.mask if mask is None else mask, everywhere)
        return told

    def _inputs(self) -> Inputs:
        return Inputs(self.order.flatten(self.hidden), self.weight, self.bias)

    def _sink(self) -> GradientSink | None:
        return self.new_sink() if self.new_sink and torch.is_grad_enabled() and self.weight.requires_grad else None

    @not_compiled
    def at_columns(self, columns: Tensor) -> Tensor:
        return self.order.unflatten(logits_at(self._inputs(), self.order.flatten(columns), self.layout, self._sink()))

    @torch.no_grad()
    def as_teacher(self, order: TokenOrder, rows: Rows, valid: int) -> Teacher:
        hidden = TokenRows.matching(self.layout.whole(self._inputs().hidden), self.order, order, rows)
        bias = None if self.bias is None else self.bias.detach()
        linear = Linear(self.weight.detach(), bias, valid, self.gemm_dtype, self.logit_dtype)
        return FusedTeacher(hidden, rows.labels, linear, self.softcap)

    def _known_scale(self, sink: GradientSink | None) -> Tensor | None:
        """A 16-bit sink would round after every chunk, so it gets the finished sum in backward."""
        if sink is None or not sink.trusts_known_scale or sink.buffer.dtype != self.dtype:
            return None
        return self.hint.grad_scale

    def _rows(self, labels: Tensor, is_trained: bool) -> Rows:
        if not self.options.skip_ignored:
            return Rows.every(labels)
        if self.trained.mask is None or not is_trained:
            return Rows.unmasked(labels, self.hint.rows)
        return Rows.trained_first(labels, self.order.flatten(self.trained.mask), self.hint.rows, self.hint.trained_rows)

    def _prepare(self, labels: Tensor, request: Request, is_sum: bool) -> HeadCall:
        factors = self.hidden, self.weight, self.bias
        is_trained = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in factors)
        rows = self._rows(self.order.flatten(labels), is_trained)
        op = request(self.order, rows)
        sink = self._sink()
        if sink is None:
            copies_weight_grad = is_trained and self.weight.requires_grad and self.weight.dtype != self.dtype
        else:
            copies_weight_grad = not is_sum or self._known_scale(sink) is None
        work = Workload(
            tokens=rows.total,
            rows=len(rows),
            columns=self.shard.pitch,
            hidden_size=self.weight.shape[1],
            dtype=self.gemm_dtype,
            logit_dtype=self.logit_dtype,
            device=self.device,
            is_trained=is_trained,
            is_sum=is_sum,
            copies_weight_grad=copies_weight_grad,
            needs_whole_rows=not isinstance(op, AtLabels),
            teacher_bytes=op.teacher_bytes,
        )
        plan = make_plan(work, self.options)
        if self.report and work.is_trained and work.rows:
            self.report(plan)
        finds_zeros = self.options.skip_ignored and not self.trained.everywhere
        return HeadCall(op, rows, self.layout, plan, self.gemm_dtype, self.logit_dtype, sink, finds_zeros)

    def _spread(self, call: HeadCall, fields: Fields) -> Fields:
        return map_fields(lambda field: self.order.unflatten(call.rows.spread(field)), fields)

    @not_compiled
    def run(self, labels: Tensor, request: Request) -> Fields:
        call = self._prepare(labels, request, is_sum=False)
        return self._spread(call, run_on_hidden(call, self._inputs()))

    @not_compiled
    def run_sum(
        self, formula: SumFormula, labels: Tensor, request: Request, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Fields]:
        call = self._prepare(labels, request, is_sum=True)
        per_row = [call.rows.select(self.order.flatten(values)) for values in per_token]
        if call.plan.schedule == "chunk":
            scale = self._known_scale(call.sink)
            scale = None if scale is None else scale.to(self.dtype)
            loss, fields = sum_in_chunks(call, self._inputs(), formula, per_row, scale)
        else:
            fields = run_on_hidden(call, self._inputs())
            loss = formula(fields, *per_row)
        return loss, self._spread(call, map_fields(Tensor.detach, fields))


def _gemm_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None, prefix: str) -> torch.dtype:
    """Check the factors, and find the dtype in which ``F.linear`` would multiply them."""
    check_float(f"{prefix}hidden", hidden)
    check_float(f"{prefix}weight", weight)
    if hidden.dim() == 0 or weight.dim() != 2:
        raise ValueError(
            f"{prefix}hidden must be (..., H) and {prefix}weight (vocabulary, H), "
            f"got {tuple(hidden.shape)} and {tuple(weight.shape)}"
        )
    check_shape(f"{prefix}weight", weight, (len(weight), hidden.shape[-1]), hidden.device)
    dtypes = {f"{prefix}hidden": hidden.dtype, f"{prefix}weight": weight.dtype}
    if bias is not None:
        check_float(f"{prefix}bias", bias)
        check_shape(f"{prefix}bias", bias, (len(weight),), hidden.device)
        dtypes[f"{prefix}bias"] = bias.dtype
    if (dtype := autocast_dtype(hidden.device)) and torch.float64 not in dtypes.values():
        return dtype
    if len(set(dtypes.values())) > 1:
        raise TypeError(f"outside autocast the head's inputs must have one dtype, got {dtypes}")
    return hidden.dtype
