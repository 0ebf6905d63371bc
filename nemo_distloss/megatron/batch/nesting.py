"""Knows when a step is waiting for its data iterator, and which models the iterator may run meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from megatron.core.transformer import TransformerConfig
from torch import nn

from nemo_distloss.megatron.stacks.model import groups_of, language_model

#: While a step reads its data: its model's config, and whether the other TP ranks wait for this one.
_reader: ContextVar[tuple[TransformerConfig, bool] | None] = ContextVar("reader", default=None)


@contextmanager
def reading_for(config: TransformerConfig, alone: bool = False) -> Iterator[None]:
    token = _reader.set((config, alone))
    try:
        yield
    finally:
        _reader.reset(token)


def check_may_run(model: nn.Module) -> None:
    """Raise if running this model now would hang, or disturb a schedule that is waiting for data."""
    if (reader := _reader.get()) is None:
        return
    config, alone = reader
    groups = groups_of(model)
    own = language_model(model).config
    obstacles = {
        "it is the model in training, or shares its config": own is config,
        # Leaving that context would have the step reduce its gradients early.
        "its config has the trained model's no_sync_func": own.no_sync_func and own.no_sync_func == config.no_sync_func,
        "it has pipeline stages, which read at different times": groups.pp is not None,
        "only the first of its TP ranks reads": alone and groups.tp is not None,
    }
    for reason in filter(obstacles.get, obstacles):
        raise ValueError(f"this model cannot run inside a step's data iterator: {reason}. Run it before the step.")
