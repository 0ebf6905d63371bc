"""Logits that exist as a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order, not_compiled
from nemo_distloss._checks import check_float, is_dtensor
from nemo_distloss.kernels.interface import Summary, stat_dtype
from nemo_distloss.vocab.dtensor import local_columns
from nemo_distloss.vocab.formula import SumFormula, sum_of_summary
from nemo_distloss.vocab.geometry import Shard, Vocab
from nemo_distloss.vocab.head.plan import default_chunk_size
from nemo_distloss.vocab.head.source import LogitSource
from nemo_distloss.vocab.ops.row_op import Fields, Request, RowOp, forward_in_chunks, map_fields
from nemo_distloss.vocab.ops.rows import Rows, TokenOrder, TokenRows
from nemo_distloss.vocab.ops.teacher import Teacher, TeacherLogits
from nemo_distloss.vocab.softmax import Softmax, map_summary, summarize_logits
from nemo_distloss.vocab.tiles import spans


class Logits(LogitSource):
    def __init__(
        self,
        logits: Tensor,
        vocab: Vocab | None = None,
        overwrite: bool = False,
        *,
        sequence_dim: int = 0,
    ) -> None:
        if is_dtensor(logits):
            if overwrite:
                raise ValueError("overwrite_logits is not safe for a DTensor, which would not notice the change")
            logits, vocab = local_columns("logits", logits, -1, vocab)
        check_float("logits", logits)
        if logits.dim() == 0:
            raise ValueError("logits must have shape (..., vocabulary), got a scalar")
        if overwrite:
            _check_overwritable(logits)
        self.logits = logits
        self.overwrite = overwrite
        self.shard = Shard.of(vocab, logits.shape[-1])
        self.device = logits.device
        self.dtype = stat_dtype(logits.dtype)
        self.order = TokenOrder(tuple(logits.shape[:-1]), sequence_dim)

    def summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        """This kernel takes all the logits at once and as they lie, and the compiler can trace it."""
        rows = summarize_logits(self.logits, labels.flatten(), softmax, self.overwrite)
        return map_summary(lambda field: field.view(self.order.shape), rows)

    def sum(
        self, formula: SumFormula, labels: Tensor, softmax: Softmax, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Summary]:
        return sum_of_summary(formula, self.summarize(labels, softmax), per_token)

    def at_columns(self, columns: Tensor) -> Tensor:
        return _Picked.apply(self.logits, columns, self.overwrite)

    @not_compiled
    def run(self, labels: Tensor, request: Request) -> Fields:
        op = request(self.order, Rows.every(self.order.flatten(labels)))
        return map_fields(self.order.unflatten, _OnLogits.apply(self.order.arranged(self.logits), op))

    def run_sum(
        self, formula: SumFormula, labels: Tensor, request: Request, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Fields]:
        fields = self.run(labels, request)
        flatten = self.order.flatten
        return formula(map_fields(flatten, fields), *map(flatten, per_token)), map_fields(Tensor.detach, fields)

    def as_teacher(self, order: TokenOrder, rows: Rows, valid: int) -> Teacher:
        logits = self.order.arranged(self.logits.detach())
        return TeacherLogits(TokenRows.matching(logits, self.order, order, rows), self.softcap)


def _check_overwritable(logits: Tensor) -> None:
    """A later use of overwritten logits must raise, and both the compiler and saved-tensor hooks bypass that check."""
    if torch.compiler.is_compiling():
        raise ValueError("overwrite_logits is not safe under torch.compile")
    message = "overwrite_logits is not safe under saved-tensor hooks, such as non-reentrant checkpointing"
    with torch.autograd.graph.disable_saved_tensors_hooks(message):
        pass
    reach = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride < reach and logits.numel():
            raise ValueError(f"overwrite_logits needs logits that do not overlap, got strides {logits.stride()}")
        reach += stride * (size - 1)


def _chunk_rows(logits: Tensor, op: RowOp) -> int:
    return default_chunk_size(op.softmax.shard.pitch * logits.element_size(), logits.device)


class _Picked(torch.autograd.Function):
    """A gather that skips the columns of -1, and may write its gradient over the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, overwrite: bool) -> Tensor:
        ctx.save_for_backward(columns, logits if overwrite else None)
        ctx.shape = logits.shape
        ctx.dtype = logits.dtype
        picked = logits.gather(-1, columns.clamp(min=0)) if logits.shape[-1] else logits.new_zeros(columns.shape)
        return picked.to(stat_dtype(logits.dtype)).masked_fill(columns < 0, 0)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        columns, logits = ctx.saved_tensors
        out = grad.new_zeros(ctx.shape, dtype=ctx.dtype) if logits is None else logits.detach().zero_()
        if out.numel():
            out.scatter_add_(-1, columns.clamp(min=0), grad.masked_fill(columns < 0, 0).to(out.dtype))
        return out, None, None


class _OnLogits(torch.autograd.Function):
    """Runs an op a chunk of rows at a time, which bounds any copy that it needs."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, op: RowOp) -> Any:
        source = TokenRows(logits)
        real = slice(0, op.softmax.shard.valid)

        def logits_of(rows: slice) -> Tensor:
            chunk = source.read(rows, real)
            return chunk.clone() if op.writes_in_forward and source.is_view else chunk

        saved, fields = forward_in_chunks(op, logits_of, _chunk_rows(logits, op))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, saved)
        ctx.op = op
        return fields

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Any) -> Any:
        logits, saved = ctx.saved_tensors
        op = ctx.op
        real = slice(0, op.softmax.shard.valid)
        factors = op.factors(saved, slice(0, len(saved)), grads)
        source = TokenRows(logits)
        grad = logits.new_empty(len(saved), logits.shape[-1])
        grad[:, real.stop :] = 0
        for rows in spans(len(grad), _chunk_rows(logits, op)):
            op.write_grad(grad[rows, real].copy_(source.read(rows, real)), rows, real, factors[rows])
        op.release()
        return grad.view(logits.shape), None
