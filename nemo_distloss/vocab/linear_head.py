"""The fused head: a ``Head`` held as hidden states and the output layer's weight."""

import torch
from torch import Tensor

from nemo_distloss._autograd import autocast_dtype
from nemo_distloss._checks import check_count, check_float, check_shape
from nemo_distloss.distributed.collectives import gather, share
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.chunks import Plan, default_chunk_size
from nemo_distloss.vocab.formula import CrossEntropy, Score
from nemo_distloss.vocab.fused import Inputs, WeightGradHook, summarize_hidden, weighted_loss
from nemo_distloss.vocab.geometry import Shard, Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.softmax import Softmax, Summary


class LinearHead(Head):
    """``hidden @ weight.T + bias``, never made whole.

    Under TP, ``hidden`` is gathered along ``sequence_dim`` if that is given, and its gradient is reduced
    once in backward.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        vocab: Vocab | None = None,
        *,
        sequence_dim: int | None = None,
        chunk_size: int | None = None,
        skip_ignored: bool = True,
        weight_grad_hook: WeightGradHook | None = None,
    ) -> None:
        self.product_dtype = _product_dtype(hidden, weight, bias)
        if sequence_dim is not None and hidden.dim() < sequence_dim + 2:
            raise ValueError(f"sequence_parallel splits dimension {sequence_dim}, but hidden is {hidden.shape}")
        self.shard = Shard.of(vocab, len(weight))
        self.device, self.dtype = hidden.device, stat_dtype(self.product_dtype)
        if chunk_size is None:
            chunk_size = default_chunk_size(self.shard, self.product_dtype, self.device)
        check_count("chunk_size", chunk_size)
        self.hidden, self.weight, self.bias, self.sequence_dim = hidden, weight, bias, sequence_dim
        self.chunk_size, self.skip_ignored, self.hook = chunk_size, skip_ignored, weight_grad_hook
        ranks = size_of(self.shard.group)
        self.shape = tuple(n * ranks if dim == sequence_dim else n for dim, n in enumerate(hidden.shape[:-1]))

    def _inputs(self) -> Inputs:
        group = self.shard.group
        dim = self.sequence_dim
        hidden = share(self.hidden, group) if dim is None else gather(self.hidden, group, dim)
        return hidden.reshape(-1, hidden.shape[-1]), self.weight, self.bias

    def _plan(self, labels: Tensor, softmax: Softmax) -> Plan:
        rows = (labels != -1).nonzero()[:, 0] if self.skip_ignored else None  # the one wait for the device
        return Plan(softmax, labels if rows is None else labels[rows], rows, self.product_dtype, self.chunk_size)

    def _summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        plan = self._plan(labels, softmax)
        log_prob, *others, argmax = summarize_hidden(self._inputs(), plan, self.hook)
        spread = [None if field is None else _spread(field, plan, labels) for field in others]
        best = None if argmax is None else _spread(argmax, plan, labels, -1)
        return Summary(_spread(log_prob, plan, labels), spread[0], spread[1], spread[2], best)

    def _weighted_loss(self, labels: Tensor, softmax: Softmax, formula: CrossEntropy, weights: Tensor) -> Score:
        trained = any(x is not None and x.requires_grad for x in (self.hidden, self.weight, self.bias))
        # An fp16 gradient underflows without the loss scale, which arrives only in backward.
        early = trained and torch.is_grad_enabled() and torch.float16 not in (self.product_dtype, self.hidden.dtype)
        if not early or weights.requires_grad:
            return super()._weighted_loss(labels, softmax, formula, weights)
        plan = self._plan(labels, softmax)
        weights = weights if plan.rows is None else weights[plan.rows]
        loss, log_prob, argmax = weighted_loss(self._inputs(), plan, self.hook, formula, weights)
        best = None if argmax is None else _spread(argmax, plan, labels, -1)
        return Score(loss, _spread(log_prob, plan, labels), best)


def _spread(values: Tensor, plan: Plan, labels: Tensor, fill: int = 0) -> Tensor:
    """Put the results of the rows that count back among all the rows."""
    return values if plan.rows is None else values.new_full(labels.shape, fill).index_copy(0, plan.rows, values)


def _product_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Check the factors, and find the dtype in which ``F.linear`` would multiply them."""
    check_float("hidden", hidden)
    check_float("weight", weight)
    if hidden.dim() == 0 or weight.dim() != 2:
        raise ValueError(
            f"hidden must be (..., H) and weight (vocabulary, H), got {tuple(hidden.shape)} and {tuple(weight.shape)}"
        )
    check_shape("weight", weight, (len(weight), hidden.shape[-1]), hidden.device)
    dtypes = {"hidden": hidden.dtype, "weight": weight.dtype}
    if bias is not None:
        check_float("bias", bias)
        check_shape("bias", bias, (len(weight),), hidden.device)
        dtypes["bias"] = bias.dtype
    if (dtype := autocast_dtype(hidden.device)) and torch.float64 not in dtypes.values():
        return dtype
    if len(set(dtypes.values())) > 1:
        raise TypeError(f"outside autocast the head's inputs must have one dtype, got {dtypes}")
    return hidden.dtype
