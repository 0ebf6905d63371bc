"""A ``loss_func(loss_mask, output)`` of Megatron-LM or Megatron-Bridge under ``check --loss``."""

import argparse
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.distributed.groups import Groups, size_of
from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron.batch import gpt_forward


def _give_megatron_lm_its_flags(config: object) -> None:
    """For a function that calls ``get_args``: each flag has its default, or else the value in the model's config."""
    if (variables := sys.modules.get("megatron.training.global_vars")) is None:
        return
    add_flags = importlib.import_module("megatron.training.arguments").add_megatron_arguments
    flags = add_flags(argparse.ArgumentParser()).parse_args([])
    vars(flags).update({name: value for name, value in vars(config).items() if name in flags})
    flags.data_parallel_size = size_of(Groups.find().dp)
    variables.set_args(flags)


class LossFunc:
    def __init__(self, function: Callable[..., Any], path: str) -> None:
        self._function = function
        self._path = path
        signature = inspect.signature(function)
        self._takes_model = "model" in signature.parameters
        try:
            signature.bind(None, None, **({"model": None} if self._takes_model else {}))
        except TypeError:
            raise ValueError(f"a loss_func must take (loss_mask, output), and {path} takes {signature}") from None

    def start(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        _give_megatron_lm_its_flags(model.config)

    def _call(self, model: nn.Module, loss_mask: Tensor, output: Tensor) -> Any:
        result = self._function(loss_mask, output, **({"model": model} if self._takes_model else {}))
        if not (isinstance(result, tuple) and len(result) in (2, 3) and isinstance(result[-1], Mapping) and result[-1]):
            raise ValueError(f"{self._path} must return (sum, count, report) or (mean, report), got {result!r}")
        return result

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Any, Callable[[Any], Any]]:
        return gpt_forward(model, batch), partial(self._call, model, batch["loss_mask"].contiguous())

    def value(self, reports: Sequence[Mapping[str, Any]]) -> Tensor:
        """As the loops log ``lm loss``, or else the first key: sums and counts add up, and means are averaged."""
        key = "lm loss" if "lm loss" in reports[0] else next(iter(reports[0]))
        pairs = [[*torch.as_tensor(each[key]).flatten().tolist(), 1.0][:2] for each in reports]
        ours = torch.tensor(pairs, dtype=torch.float64, device=torch.cuda.current_device())
        total, count = all_reduce(ours.sum(0), Groups.find().dp_cp)
        return total / count
