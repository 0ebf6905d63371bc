"""The log-probs of K ids in each row, and of all the other ids together.

The others' probability is summed from their own logits. As 1 minus the rest it would round to 0 wherever the model
is confident. So a row is first made coarse: K logits, and the log-sum-exp of the others as one more.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss._numbers import as_divisor
from nemo_distloss.distributed.collectives import all_gather, all_reduce
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import MAX, NUM_FACTORS, SUM_EXP, stat_dtype
from nemo_distloss.vocab.ops.row_op import Fields, Request, RowOp
from nemo_distloss.vocab.ops.rows import Places
from nemo_distloss.vocab.softmax import Softmax


def check_ids(name: str, ids: Tensor, size: int) -> None:
    ok = (ids >= -1) & (ids < size)
    check_values(ok, f"{name} must be in [0, {size}), or -1 for none", lambda: ids[~ok][0].item())


def first_occurrences(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each entry of ``[..., K]``, the first place in its row that has the same id, and whether that is its own."""
    ordered, places = ids.sort(stable=True)
    first = places.gather(-1, torch.searchsorted(ordered.contiguous(), ids.contiguous()))
    return first, first == torch.arange(ids.shape[-1], device=ids.device)


class AtIds(RowOp):
    """Its result is ``[rows, K + 1]``. No row of ``ids`` may repeat one, and -1 is none.

    With ``top_k``, a second result holds so many of each row's most likely ids.
    """

    writes_in_forward = True

    def __init__(self, softmax: Softmax, labels: Tensor, ids: Tensor, top_k: int = 0) -> None:
        super().__init__(softmax, labels)
        self.ids = ids.masked_fill(labels[:, None] < 0, -1)
        self.top_k = top_k

    @staticmethod
    def request(softmax: Softmax, ids: Tensor, top_k: int = 0) -> Request:
        return lambda order, rows: AtIds(softmax, rows.labels, rows.select(order.flatten(ids)), top_k)

    def part(self, places: Places) -> RowOp:
        return AtIds(self.softmax, self.labels[places], self.ids[places])

    def _places(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """The ids as columns of a tile, and which of them it has."""
        spec = self.spec_of(columns)
        places = self.ids[rows] - spec.start
        return places.clamp(0, spec.valid - 1), (places >= 0) & (places < spec.valid)

    @staticmethod
    def _hide(tile: Tensor, places: Tensor, here: Tensor) -> None:
        tile.scatter_reduce_(1, places, torch.where(here, -torch.inf, torch.inf).to(tile.dtype), "amin")

    def _split(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """This rank's logits at the ids, and its statistics of the others."""
        columns = slice(0, logits.shape[1])
        spec = self.spec_of(columns)
        if not spec.valid:
            return logits.new_zeros(self.ids[rows].shape), ops.row_stats(logits, self.labels[rows], *spec)
        places, here = self._places(rows, columns)
        picked = logits.gather(1, places)
        self._hide(logits, places, here)
        stats = ops.row_stats(logits, self.labels[rows], *spec)
        logits.scatter_reduce_(1, places, picked.masked_fill(~here, -torch.inf), "amax")
        return picked.masked_fill_(~here, 0), stats

    def forward(self, logits: Tensor, rows: slice) -> tuple[Tensor, Fields]:
        """One all-gather of the statistics, and one all-reduce of K numbers a row."""
        spec = self.softmax.spec
        picked, stats = self._split(logits, rows)
        stats, _ = self.softmax.finish(stats, self.labels[rows], self._padded_rows(rows))
        picked = all_reduce(picked.to(stats.dtype), self.softmax.shard.group)
        is_id = self.ids[rows] >= 0
        num_ids = is_id.sum(1, keepdim=True)
        maximum = stats[:, MAX, None]
        sum_exp = stats[:, SUM_EXP, None]
        slopes = torch.ones_like(picked)
        if spec.softcap:
            squashed = (picked / spec.softcap).tanh()
            picked = squashed * spec.softcap
            slopes = 1 - squashed.square()
            hidden_share = num_ids * ((-spec.softcap - maximum) * spec.scale).exp()  # the cap made -inf finite
            sum_exp = (sum_exp - hidden_share).masked_fill(num_ids == self.softmax.shard.size, 0)
        coarse = torch.cat([picked.masked_fill(~is_id, -torch.inf), maximum], dim=1)
        coarse = (coarse - coarse.amax(1, keepdim=True)) * spec.scale
        coarse[:, -1:] += sum_exp.log()
        log_probs = coarse.log_softmax(1)
        top_ids = [self._top_ids(logits, rows)] if self.top_k else []
        return torch.cat([maximum, sum_exp, slopes, log_probs], dim=1), (self._selected(log_probs, rows), *top_ids)

    def _top_ids(self, logits: Tensor, rows: slice) -> Tensor:
        """The best of every rank's best, for one more all-gather. fp32 holds each id exactly."""
        shard = self.softmax.shard
        values, columns = logits.topk(min(self.top_k, logits.shape[1]))
        best = torch.stack([values.to(stat_dtype(values.dtype)), columns + shard.start])
        best = torch.nn.functional.pad(best, (0, self.top_k - best.shape[2]), value=-torch.inf)
        values, ids = all_gather(best, shard.group, dim=2)
        return ids.gather(1, values.topk(self.top_k).indices).long().masked_fill(self.labels[rows, None] < 0, -1)

    def _selected(self, values: Tensor, rows: slice) -> Tensor:
        """``[rows, K + 1]`` with 0 where there is no id, or the row is masked."""
        return values.masked_fill(torch.cat([self.ids[rows], self.labels[rows, None]], dim=1) < 0, 0)

    def factors(self, saved: Tensor, rows: slice, grads: Sequence[Tensor | None]) -> Tensor:
        """The kernel's five for the other columns, and then the gradient itself at each id."""
        num_ids = self.ids.shape[1]
        maximum, sum_exp, slopes, log_probs = saved.split([1, 1, num_ids, num_ids + 1], dim=1)
        grad = torch.zeros_like(log_probs) if grads[0] is None else self._selected(grads[0], rows)
        grad = self._selected(grad - log_probs.exp() * grad.sum(1, keepdim=True), rows) * self.softmax.spec.scale
        unused = grad.new_zeros(len(grad), NUM_FACTORS - 2)
        return torch.cat([maximum, grad[:, -1:] / as_divisor(sum_exp), unused, grad[:, :-1] * slopes], dim=1)

    def write_grad(self, tile: Tensor, rows: slice, columns: slice, factors: Tensor) -> None:
        if not tile.numel():
            return
        places, here = self._places(rows, columns)
        self._hide(tile, places, here)  # so the kernel writes 0 there
        ops.row_grad_(tile, self.labels[rows], factors[:, :NUM_FACTORS], *self.spec_of(columns))
        tile.scatter_add_(1, places, factors[:, NUM_FACTORS:].masked_fill(~here, 0).to(tile.dtype))
