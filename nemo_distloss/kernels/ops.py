"""The kernels as registered torch operators, so that ``torch.compile`` can trace through their callers.

Here ``logits`` is ``[..., width]`` with any strides, ``labels`` has one entry for each of its rows, and
the trailing arguments are the fields of a ``RowSpec``. A divergence takes ``[rows, width]`` and a ``PairSpec``.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_distloss.kernels.backends import backend_of, select
from nemo_distloss.kernels.interface import (
    MAX,
    NUM_FACTORS,
    NUM_STATS,
    PairSpec,
    RowSpec,
    empty_finished_rows,
    stat_dtype,
)
from nemo_distloss.kernels.torch import kernel as torch_kernel

_SPEC = "SymInt start, SymInt valid, float scale, float softcap, bool with_sum, bool with_entropy, bool with_argmax"
_PAIR_SPEC = "str kind, float beta, float scale, float softcap, float teacher_softcap"


def _as_rows(tensor: Tensor) -> Tensor:
    """``[A, B, width]`` with unit stride along a row. Two row strides cover slices and transposes for free."""
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        tensor = tensor.contiguous()
    return tensor.flatten(0, -3) if tensor.dim() >= 3 else tensor[(None,) * (3 - tensor.dim())]


def _new_tokens(labels: Tensor, weights: Tensor | None, _: int, dtype: torch.dtype, *__: Any) -> tuple[Tensor, Tensor]:
    return labels.new_empty(labels.shape), labels.new_empty(labels.shape, dtype=dtype)


def _mask_tokens(labels: Tensor, weights: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    if not labels.numel():
        return _new_tokens(labels, weights, *options)
    flat = labels.contiguous().view(-1), None if weights is None else weights.contiguous().view(-1)
    new_labels, new_weights = select(labels.device)[1].mask_tokens(*flat, *options)
    return new_labels.view(labels.shape), new_weights.view(labels.shape)


def _new_order(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return labels.new_empty(labels.shape), labels.new_empty(labels.shape), labels.new_zeros(())


def _unmasked_first(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return select(labels.device)[1].unmasked_first(labels.contiguous()) if len(labels) else _new_order(labels)


def _new_stats(logits: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(labels.numel(), NUM_STATS, dtype=stat_dtype(logits.dtype))


def _row_stats(logits: Tensor, labels: Tensor, *fields: Any) -> Tensor:
    spec, labels = RowSpec(*fields), labels.contiguous().view(-1)
    if spec.valid and len(labels):
        return select(logits.device)[1].row_stats(_as_rows(logits), labels, spec)
    stats = _new_stats(logits, labels).zero_()
    stats[:, MAX].masked_fill_(labels >= 0, -torch.inf)
    return stats


def _write_grad(logits: Tensor, labels: Tensor, factors: Tensor, out: Tensor, spec: RowSpec) -> None:
    if not (spec.valid and labels.numel()):
        out.zero_()
        return
    rows = _as_rows(logits)
    out_rows = rows if out is logits else _as_rows(out)
    kernel = select(logits.device)[1]
    kernel.row_grad(rows, labels.contiguous().view(-1), factors.contiguous(), out_rows, spec)
    if out_rows.data_ptr() != out.data_ptr():
        out.copy_(out_rows.view(out.shape))


def _new_grad(logits: Tensor, *_: Any) -> Tensor:
    keep_order = logits.dim() == 3 and logits.stride(-1) == 1  # a transposed [s, b, v] gets its own layout back
    return torch.empty_like(logits) if keep_order else logits.new_empty(logits.shape)


def _row_grad(logits: Tensor, labels: Tensor, factors: Tensor, *fields: Any) -> Tensor:
    out = _new_grad(logits)
    _write_grad(logits, labels, factors, out, RowSpec(*fields))
    return out


def _row_grad_(logits: Tensor, labels: Tensor, factors: Tensor, *fields: Any) -> None:
    _write_grad(logits, labels, factors, logits, RowSpec(*fields))
    torch.autograd.graph.increment_version(logits)  # whoever else saved the logits must raise


def _new_rows(parts: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return empty_finished_rows(parts)


def _finish_rows(parts: Tensor, labels: Tensor, *options: Any) -> tuple[Tensor, ...]:
    if not labels.numel():
        return _new_rows(parts)
    if not parts[0].is_contiguous():
        parts = parts.contiguous()
    return select(parts.device)[1].finish_rows(parts, labels.contiguous().view(-1), *options)


def finish_rows_asserts(labels: Tensor) -> bool:
    """Whether its kernel checks the labels and the shards' widths, which then takes no launch."""
    return (
        labels.is_cuda and not torch.compiler.is_compiling() and labels.numel() > 0 and backend_of(labels) == "triton"
    )


def _new_factors(stats: Tensor, *_: Any) -> Tensor:
    return stats.new_empty(stats.shape[0], NUM_FACTORS)


def _grad_factors(stats: Tensor, labels: Tensor, scale: float, size: int, *grads: Tensor | None) -> Tensor:
    if not labels.numel():
        return _new_factors(stats)
    return select(stats.device)[1].grad_factors(stats.contiguous(), labels.contiguous().view(-1), grads, scale, size)


def _new_sums(logits: Tensor, teacher: Tensor, labels: Tensor, normalizers: Tensor, *_: Any) -> Tensor:
    return normalizers.new_empty(len(labels), 2)


def _divergence_sums(logits: Tensor, teacher: Tensor, labels: Tensor, normalizers: Tensor, *fields: Any) -> Tensor:
    if not logits.numel():
        return normalizers.new_zeros(len(labels), 2)
    tensors = _as_rows(logits)[0], _as_rows(teacher)[0], labels.contiguous(), normalizers.contiguous()
    return select(logits.device)[1].divergence_sums(*tensors, PairSpec(*fields))


def _divergence_grad_(logits: Tensor, teacher: Tensor, labels: Tensor, factors: Tensor, *fields: Any) -> None:
    """``logits`` has unit stride along a row."""
    if logits.numel():
        tensors = logits, _as_rows(teacher)[0], labels.contiguous(), factors.contiguous()
        select(logits.device)[1].divergence_grad(*tensors, PairSpec(*fields))
        torch.autograd.graph.increment_version(logits)


def _new_dots(hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    return hidden.new_empty(columns.shape, dtype=stat_dtype(hidden.dtype))


def _gathered_dots(hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    if not (columns.numel() and weight.numel()):
        return _new_dots(hidden, weight, columns).zero_()
    return select(hidden.device)[1].gathered_dots(hidden.contiguous(), weight.contiguous(), columns.contiguous())


def _gathered_sums_(out: Tensor, source: Tensor, index: Tensor, scales: Tensor, offsets: Tensor, add: bool) -> None:
    if not (out.numel() and index.numel() and source.numel()):
        if not add:
            out.zero_()
        return
    dense = out.contiguous()
    index = index.contiguous()
    offsets = offsets.contiguous()
    select(out.device)[1].gathered_sums(dense, source.contiguous(), index, scales.contiguous(), offsets, add)
    if dense is not out:
        out.copy_(dense)
    torch.autograd.graph.increment_version(out)


def _wide_matmul_(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    has_tensor_cores = out.is_cuda and torch.cuda.get_device_capability(out.device)[0] >= 8  # that Triton can use
    kernel = select(out.device)[1] if has_tensor_cores and left.numel() and right.numel() else torch_kernel
    kernel.wide_matmul(out, left, right, add)


def register(name: str, schema: str, run: Any, fake: Any) -> Any:
    torch.library.define(f"nemo_distloss::{name}", schema)
    torch.library.impl(f"nemo_distloss::{name}", "default", run)
    torch.library.register_fake(f"nemo_distloss::{name}", fake)
    return getattr(torch.ops.nemo_distloss, name).default


mask_tokens = register(
    "mask_tokens",
    "(Tensor labels, Tensor? weights, int ignore_index, ScalarType dtype, bool for_mean) -> (Tensor, Tensor)",
    _mask_tokens,
    _new_tokens,
)
unmasked_first = register("unmasked_first", "(Tensor labels) -> (Tensor, Tensor, Tensor)", _unmasked_first, _new_order)
row_stats = register("row_stats", f"(Tensor logits, Tensor labels, {_SPEC}) -> Tensor", _row_stats, _new_stats)
row_grad = register(
    "row_grad", f"(Tensor logits, Tensor labels, Tensor factors, {_SPEC}) -> Tensor", _row_grad, _new_grad
)
row_grad_ = register(
    "row_grad_", f"(Tensor(a!) logits, Tensor labels, Tensor factors, {_SPEC}) -> ()", _row_grad_, lambda *_: None
)
finish_rows = register(
    "finish_rows",
    "(Tensor parts, Tensor labels, float scale, SymInt size, Tensor? widths=None) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _finish_rows,
    _new_rows,
)
grad_factors = register(
    "grad_factors",
    "(Tensor stats, Tensor labels, float scale, SymInt size, "
    "Tensor? log_prob, Tensor? log_sum_exp, Tensor? mean_log_prob, Tensor? entropy) -> Tensor",
    _grad_factors,
    _new_factors,
)
divergence_sums = register(
    "divergence_sums",
    f"(Tensor logits, Tensor teacher, Tensor labels, Tensor normalizers, {_PAIR_SPEC}) -> Tensor",
    _divergence_sums,
    _new_sums,
)
divergence_grad_ = register(
    "divergence_grad_",
    f"(Tensor(a!) logits, Tensor teacher, Tensor labels, Tensor factors, {_PAIR_SPEC}) -> ()",
    _divergence_grad_,
    lambda *_: None,
)
gathered_dots = register(
    "gathered_dots", "(Tensor hidden, Tensor weight, Tensor columns) -> Tensor", _gathered_dots, _new_dots
)
gathered_sums_ = register(
    "gathered_sums_",
    "(Tensor(a!) out, Tensor source, Tensor index, Tensor scales, Tensor offsets, bool add) -> ()",
    _gathered_sums_,
    lambda *_: None,
)
wide_matmul_ = register(
    "wide_matmul_", "(Tensor(a!) out, Tensor left, Tensor right, bool add) -> ()", _wide_matmul_, lambda *_: None
)
