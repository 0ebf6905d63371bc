"""Gets a micro-batch to every rank of a TP group, whether each reads the data, or only the first."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.megatron.packing import describes_packing


class _Announced(NamedTuple):
    """A tensor that will follow on the device."""

    shape: torch.Size
    dtype: torch.dtype


class Readers:
    """Which ranks of a TP group have a data iterator. They tell each other once, for each virtual stage and mode."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], list[bool]] = {}

    def of(
        self, core: LanguageModule, data_iterator: Iterator[Batch] | None, group: ProcessGroup | None
    ) -> Literal["all", "first", "none"]:
        reads = data_iterator is not None
        key = (getattr(core, "vp_stage", None), core.training, size_of(group))
        if group is None:
            self._known[key] = [reads]
        elif key not in self._known:
            ours = torch.tensor([reads], dtype=torch.uint8, device=torch.cuda.current_device())
            self._known[key] = all_gather(ours, group).bool().tolist()
        readers = self._known[key]
        if readers[rank_in(group)] != reads:
            raise ValueError(f"the data iterator must be None on the same ranks at every step, got {data_iterator!r}")
        if readers[0]:
            return "all" if all(readers) else "first"
        if any(readers) or core.pre_process or core.post_process or getattr(core, "mtp_process", False):
            raise ValueError("this pipeline stage needs data, and the data iterator of its first TP rank is None")
        return "none"


def from_first_rank(batch: Batch, group: ProcessGroup | None) -> Callable[[], Batch]:
    """The first rank passes a batch on the host, which only it holds. Each call of the result brings that to all.

    Boundaries and other small values are sent at once, and stay on the host.
    """

    def announced(key: str, value: object) -> object:
        if isinstance(value, Tensor) and value.dim() > 1 and not describes_packing(key):
            return _Announced(value.shape, value.dtype)
        return value.cpu().clone() if isinstance(value, Tensor) else value  # a view would be pickled with its base

    box = [{key: announced(key, value) for key, value in batch.items()}]
    dist.broadcast_object_list(box, group=group, group_src=0)

    def receive(key: str, value: object) -> object:
        if not isinstance(value, _Announced):
            return value
        tensor = torch.empty(value.shape, dtype=value.dtype, device=torch.cuda.current_device())
        if not rank_in(group):
            tensor.copy_(batch[key], non_blocking=True)
        dist.broadcast(tensor.view(torch.uint8), group=group, group_src=0)  # no backend has every dtype
        return tensor

    return lambda: {key: receive(key, value) for key, value in box[0].items()}


def copied(batch: MicroBatch) -> MicroBatch:
    """An iterator may refill its host tensors with the next micro-batch, while this one still waits."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor) and value.is_cpu}
    return batch.updated(
        {key: torch.empty_like(tensor, pin_memory=tensor.is_pinned()).copy_(tensor) for key, tensor in tensors.items()}
    )
