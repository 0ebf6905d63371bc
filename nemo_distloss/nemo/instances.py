"""What we set on NeMo's models, strategies and samplers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from nemo_distloss.megatron.stacks.instances import overridden


def set_loss_reduction(chunks: Sequence[nn.Module], stage: str, reduction: nn.Module) -> None:
    for chunk in chunks:
        setattr(chunk, f"_{stage}_loss_reduction", reduction)
        if getattr(chunk, f"{stage}_loss_reduction") is not reduction:
            raise TypeError(f"{type(chunk).__name__}.{stage}_loss_reduction ignores _{stage}_loss_reduction")


def testing_with(pipeline: Any, reduction: nn.Module) -> AbstractContextManager[None]:
    """NeMo's models have no attribute for the reduction of ``trainer.test``, but its test step has an argument."""
    return overridden(pipeline, test_step=partial(pipeline.test_step, loss_reduction=reduction))


def _configure_callbacks(model: Any, action: Callable[[Any], None]) -> Any:
    action(model)
    return type(model).configure_callbacks(model)


def call_as_each_trainer_starts(model: nn.Module, action: Callable[[Any], None]) -> None:
    """Lightning asks a model for its own callbacks."""
    vars(model).setdefault("configure_callbacks", partial(_configure_callbacks, model, action))


def change_loaders(strategy: Any, change: Callable[[DataLoader[Any]], DataLoader[Any]]) -> None:
    """Each data loader passes through ``change`` before NeMo's strategy gives it a sampler."""
    vars(strategy)["process_dataloader"] = lambda loader: type(strategy).process_dataloader(strategy, change(loader))


def change_sampled_loaders(sampler: Any, change: Callable[[DataLoader[Any]], DataLoader[Any]]) -> None:
    """Each loader that NeMo's data sampler builds passes through ``change``. It keeps little of the one it is given."""
    vars(sampler)["transform_dataloader"] = lambda loader: change(type(sampler).transform_dataloader(sampler, loader))
