"""Writes a parallel model for transformers, by the code that exports a run."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch.distributed as dist
from torch import nn

from nemo_distloss._files import check_unused, whole_folder
from nemo_distloss.distributed.collectives import gather_objects
from nemo_distloss.megatron.stacks.model import data_parallel_wrapper, is_reward_model, is_under_fsdp, language_model
from nemo_distloss.models.export.gather import whole_weights
from nemo_distloss.models.export.model import write_model
from nemo_distloss.models.settings import settings_of


def _on_first_rank(action: Callable[[], None]) -> None:
    """The other ranks wait for it, and raise too if it fails."""
    failure = None
    try:
        if dist.get_rank() == 0:
            action()
    except Exception as error:
        failure = type(error) if isinstance(error, OSError) else ValueError, str(error)
        raise
    finally:
        first, *_ = gather_objects(failure, dist.group.WORLD)
    if first is not None:
        kind, message = first
        raise kind(message)


def _finish_updating(chunk: nn.Module) -> None:
    """Megatron's distributed optimizer may leave the gather of the updated weights to the next forward pass."""
    if is_under_fsdp(chunk):
        raise ValueError("save_pretrained cannot gather a model that is under FSDP")
    if (ddp := data_parallel_wrapper(chunk)) is not None and ddp.ddp_config.overlap_param_gather:
        ddp.start_param_sync(force_sync=True)


def save_pretrained(model: nn.Module | Sequence[nn.Module], folder: str | os.PathLike[str]) -> None:
    """Write a model of ``from_pretrained`` for transformers, in its own dtype. Every rank calls it.

    The folder also gets the source's config, tokenizer and generation settings. The first rank writes it, whole or
    not at all, and it must be new or empty. The model may be wrapped, in Megatron's DDP.
    """
    chunks = list(model) if isinstance(model, Iterable) else [model]
    stages = [language_model(chunk) for chunk in chunks]
    if not stages or not all(hasattr(stage, "pretrained_source") for stage in stages):
        raise TypeError("save_pretrained needs a model from from_pretrained, or the list of its virtual stages")
    first = stages[0]
    source = first.pretrained_source
    if source.model_class is not None:
        raise ValueError(f"a {source.model_class.__name__} has arithmetic of its own, which no exported family has")
    settings = settings_of(first.config) | first.padded_heads.settings(padded=False)
    settings |= {"vocab_size": source.vocab_size, "reward": is_reward_model(first)}
    source.origin.target(settings)  # which refuses a model that transformers cannot express
    target = Path(folder).expanduser()
    _on_first_rank(lambda: check_unused(target))
    for chunk in chunks:
        _finish_updating(chunk)
    tensors = {key: first.padded_heads.real(key, weight) for key, weight in whole_weights(stages).items()}

    def write() -> None:
        with whole_folder(target) as partial:
            write_model(tensors, settings, source.origin, copy.deepcopy(source.tokenizer), partial)

    _on_first_rank(write)
