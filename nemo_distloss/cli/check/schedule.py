"""Runs any masked-token loss through Megatron's schedule and DDP, and asks whether its gradient depends on the layout.

The reference is the same loss on one rank, with the whole batch as one micro-batch.
"""

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import nemo_distloss.nemo  # noqa: F401  # isort: skip  (first, so that a missing NeMo is explained)

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from nemo.lightning.megatron_parallel import MegatronLossReduction
from torch import Tensor

from nemo_distloss.cli.check.layout import Layout, Row, error
from nemo_distloss.cli.check.model import LIMIT, SmallGpt, alone_before, gradient_of, side_by_side
from nemo_distloss.distributed.collectives import from_last_rank
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses import Loss
from nemo_distloss.losses.batch import MicroBatch
from nemo_distloss.megatron import FusedHead
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.megatron.batch.slicing import this_ranks_part
from nemo_distloss.megatron.step.uncounted import EqualCounts
from nemo_distloss.nemo.reductions import Reduction, counterpart


def _load(path: str) -> Any:
    """``package.module.Name`` or ``package.module:Name``: a class or function without arguments, or an instance."""
    module, _, name = path.replace(":", ".").rpartition(".")
    sys.path.insert(0, os.getcwd())
    found = getattr(importlib.import_module(module), name, None) if module else None
    kinds = MegatronLossReduction, Loss
    loss = found() if callable(found) and not isinstance(found, kinds) else found
    if not isinstance(loss, kinds):
        raise ValueError(f"--loss must be the import path of a MegatronLossReduction or a Loss, and {path} is {loss!r}")
    return counterpart(loss) if isinstance(loss, Loss) else loss


class _Unguarded(EqualCounts):
    """Lets a step run that training would refuse, to show how far off it is."""

    def check(self, counts: Tensor) -> None:
        pass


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
        model, loss = self.gpt.build(layout), _load(self.path)
        place = parallel_state.get_data_parallel_rank()
        ours = torch.arange(self.rows).view(layout.dp, -1, micro_batch)[place]
        groups = Groups.find()
        wholes = [{key: value[rows] for key, value in self._batch(even).items()} for rows in ours]
        batches = [this_ranks_part(MicroBatch(whole, groups)) for whole in wholes]
        counted = self.callback and isinstance(loss, Reduction)
        if isinstance(loss, Reduction):
            loss.objective.equal_counts = _Unguarded()
        if counted and model.module.post_process:
            loss.objective.count(batches, model.config)

        def forward_step(remaining: Iterator[Any], _: Any) -> tuple[Any, Any]:
            batch = next(remaining)
            with FusedHead().on(model) if counted else nullcontext():
                output = gpt_forward(model, batch)
            offered = {"batch": batch, "model": model, "forward_module": model, "tensor": output}  # as NeMo does
            loss.setup(**{name: offered[name] for name in inspect.getfullargspec(loss.setup).args if name in offered})
            return output, loss

        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=model,
            num_microbatches=len(batches),
            seq_length=self.length,
            micro_batch_size=micro_batch,
        )
        return from_last_rank(loss.reduce(reports).cpu() if reports else torch.empty(0), groups.pp), gradient_of(model)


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
    _load(path)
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
