"""Runs any masked-token loss through Megatron's schedule and DDP, and asks whether its gradient depends on the layout.

The reference is the same loss on one rank, with the whole batch as one micro-batch.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from nemo_distloss._names import imported
from nemo_distloss.cli.check.layout import Layout, Row, error
from nemo_distloss.cli.check.loss_func import LossFunc
from nemo_distloss.cli.check.model import LIMIT, SmallGpt, alone_before, gradient_of, side_by_side
from nemo_distloss.distributed.collectives import from_last_rank
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.megatron.batch.slicing import this_ranks_part


class _Subject(Protocol):
    """The loss that is checked, for one step."""

    def start(self, model: nn.Module, batches: Sequence[Batch]) -> None: ...

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Any, Callable[[Any], Any]]: ...

    def value(self, reports: Sequence[Any]) -> Tensor:
        """The step's loss, as it would be logged."""


def _takes_arguments(found: object) -> bool:
    if not callable(found) or inspect.isclass(found) or isinstance(found, nn.Module):
        return False
    return any(each.default is each.empty for each in inspect.signature(found).parameters.values())


def _load(path: str, callback: bool) -> _Subject:
    found = imported(path)
    if _takes_arguments(found):
        if not callback:
            raise ValueError(f"--no-callback concerns one of our losses, and {path} is a loss_func")
        return LossFunc(found, path)
    from nemo_distloss.cli.check.reduction import NemoReduction  # a loss_func needs no NeMo

    return NemoReduction(found, path, callback)


class _Trial:
    def __init__(self, path: str, layout: Layout, per_token: bool, callback: bool) -> None:
        self.path = path
        self.callback = callback
        self.gpt = SmallGpt(layout, per_token)
        self.vocabulary, self.rows, self.length = self.gpt.vocabulary, 4 * layout.dp, self.gpt.length

    def _batch(self, even: bool) -> dict[str, Tensor]:
        generator, shape = torch.Generator().manual_seed(0), (self.rows, self.length)
        tokens, labels = torch.randint(self.vocabulary, (2, *shape), generator=generator)
        positions = torch.arange(self.length).expand(shape)
        first = 0 if even else torch.randint(self.length - 1, (self.rows, 1), generator=generator)
        mask = (positions >= first) & (even | (torch.rand(shape, generator=generator) < 0.7)) | (
            positions == self.length - 1
        )
        return {"tokens": tokens, "labels": labels, "loss_mask": mask.float(), "position_ids": positions}

    def step(self, layout: Layout, micro_batch: int, even: bool) -> tuple[Tensor, list[Any]]:
        """The reported loss, and this rank's pieces of the gradient."""
        model, loss = self.gpt.build(layout), _load(self.path, self.callback)
        place = parallel_state.get_data_parallel_rank()
        ours = torch.arange(self.rows).view(layout.dp, -1, micro_batch)[place]
        groups = Groups.find()
        wholes = [{key: value[rows] for key, value in self._batch(even).items()} for rows in ours]
        batches = [this_ranks_part(MicroBatch(whole, groups)) for whole in wholes]
        loss.start(model, batches)
        reports = get_forward_backward_func()(
            forward_step_func=lambda remaining, _: loss.forward(model, next(remaining)),
            data_iterator=iter(batches),
            model=model,
            num_microbatches=len(batches),
            seq_length=self.length,
            micro_batch_size=micro_batch,
        )
        return from_last_rank(loss.value(reports).cpu() if reports else torch.empty(0), groups.pp), gradient_of(model)


def _verdict(even: Row, uneven: Row, ratio: float, layout: Layout) -> str:
    if even.gradient > LIMIT:
        factors = {"DP": layout.dp, "CP": layout.cp, "DP * CP": layout.dp * layout.cp, "the number of micro-batches": 4}
        names = [
            f"{verb} {name}"
            for name, size in factors.items()
            for verb, factor in (("multiplied by", size), ("divided by", 1 / size))
            if size > 1 and abs(ratio / factor - 1) < 0.01
        ]
        cause = f": it is {' or '.join(names)}" if names else ""
        return f"The gradient depends on the layout with any masks. It is {ratio:.3g} times the true one{cause}."
    if uneven.gradient > LIMIT:
        return "The gradient depends on the layout: it is right only with even masks, as a mean of means is."
    if max(even.value, uneven.value) > LIMIT:
        return "The gradient does not depend on the layout, but the reported loss does."
    return "The gradient does not depend on the layout."


def check_loss(path: str, layout: Layout, per_token: bool, callback: bool) -> tuple[list[Row], str]:
    """Each rank makes the reference in a world of its own, and only then joins the others."""
    _load(path, callback)
    trial, results = _Trial(path, layout, per_token, callback), {}
    with alone_before(layout):
        references = {even: trial.step(Layout(), trial.rows, even) for even in (True, False)}
    for even, (true_value, true_pieces) in references.items():
        value, found = trial.step(layout, 1, even)
        actual, expected = side_by_side(found, true_pieces)
        errors = torch.tensor([error([value], [true_value]), error(actual, expected)]).nan_to_num(torch.inf).cuda()
        dist.all_reduce(errors, dist.ReduceOp.MAX)
        norms = [torch.cat([x.flatten() for x in side]).norm().item() for side in (actual, expected)]
        row = Row(f"{'even' if even else 'uneven'} masks, 4 micro-batches", errors[0].item(), errors[1].item(), LIMIT)
        results[even] = row, norms[0] / norms[1]
    (even_row, ratio), (uneven_row, _) = results.values()
    return [even_row, uneven_row], _verdict(even_row, uneven_row, ratio, layout)
