"""Gets a micro-batch to every rank that needs it, whether each reads the data or only some do."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch, describes_packing
from nemo_distloss.losses.sequences import cu_seqlens_key
from nemo_distloss.megatron.batch.masks import masks_more_than_the_future


class _Announced(NamedTuple):
    """A tensor that will follow on the device."""

    shape: torch.Size
    dtype: torch.dtype


def _store_key(stage: int, core: LanguageModule) -> str:
    return f"nemo_distloss/stage {stage} has data/training={core.training}"


def _read_by_every_layer(core: LanguageModule, batch: MicroBatch) -> str | None:
    """A key of the batch without which a stage would compute something else."""
    keys = ["packed_seq_params", "cp_batch", "routed_experts"]
    if core.config.num_moe_experts:
        keys.append("padding_mask")
    if getattr(core, "position_embedding_type", None) == "mrope":
        keys.append("position_ids")
    found = cu_seqlens_key(batch) or next((key for key in keys if batch.get(key) is not None), None)
    return found or ("attention_mask" if masks_more_than_the_future(core, batch) else None)


class Readers:
    """Which ranks have a data iterator. They tell each other once, for each virtual stage and mode.

    Pipeline stages reach their forward steps at different times, so they cannot meet in a collective. Each leaves its
    answer in the group's store, before the hidden states that the last stage waits for.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], list[bool]] = {}
        self._stages_without_data: dict[bool, list[int]] = {}  # in training, and in evaluation

    def of(
        self, core: LanguageModule, data_iterator: Iterator[Batch] | None, groups: Groups
    ) -> Literal["all", "first", "none"]:
        """Which ranks of this TP group read."""
        group = groups.tp
        reads = data_iterator is not None
        virtual_stage = getattr(core, "vp_stage", None) or 0
        key = (virtual_stage, core.training, size_of(group))
        if key not in self._known:
            self._known[key] = [reads]
            if group is not None:
                ours = torch.tensor([reads], dtype=torch.uint8, device=torch.cuda.current_device())
                self._known[key] = all_gather(ours, group).bool().tolist()
            if groups.pp is not None and not core.pre_process and not core.post_process:
                stage = virtual_stage * size_of(groups.pp) + rank_in(groups.pp)
                store = groups.pp.get_group_store()
                store.set(_store_key(stage, core), str(self._known[key][0]))
                store.wait([_store_key(stage, core)])  # because set returns before the value has arrived
        readers = [reads] if group is None else self._known[key]
        if readers[rank_in(group)] != reads:
            raise ValueError(f"the data iterator must be None on the same ranks at every step, got {data_iterator!r}")
        if readers[0]:
            return "all" if all(readers) else "first"
        if any(readers) or core.pre_process or core.post_process or getattr(core, "mtp_process", False):
            raise ValueError("this pipeline stage needs data, and the data iterator of its first TP rank is None")
        return "none"

    def check_every_stage_knows(self, core: LanguageModule, batch: MicroBatch) -> None:
        """On the last stage: raise if the batch changes what the layers compute, and a middle stage has no data."""
        group = batch.groups.pp
        if group is None or not core.post_process:
            return
        if core.training not in self._stages_without_data:
            middle = range(1, size_of(group) * ((getattr(core, "vp_stage", None) or 0) + 1) - 1)
            store = group.get_group_store()
            found = [stage for stage in middle if store.get(_store_key(stage, core)) == b"False"]
            self._stages_without_data[core.training] = found
        if (stages := self._stages_without_data[core.training]) and (key := _read_by_every_layer(core, batch)):
            raise ValueError(
                f"the batch has {key}, which every layer needs, and pipeline stage {stages[0]} has no data iterator. "
                "Build the datasets on the first TP rank of every stage. In Megatron-LM, build_gpt_datasets takes "
                "built_on_rank."
            )


class AllRead(Readers):
    """For micro-batches that every rank is given, so that none has to ask."""

    def of(self, *_: object) -> Literal["all"]:
        return "all"

    def check_every_stage_knows(self, core: LanguageModule, batch: MicroBatch) -> None:
        pass


def from_first_rank(batch: MicroBatch, group: ProcessGroup | None) -> Callable[[Collection[str]], MicroBatch]:
    """The first rank passes a batch on the host, which only it holds. Each call of the result brings that to all.

    A call names the keys to leave out. ``cu_seqlens`` and other small values are sent at once, and stay on the host.
    """

    def announced(key: str, value: object) -> object:
        if isinstance(value, Tensor) and value.dim() > 1 and not describes_packing(key):
            return _Announced(value.shape, value.dtype)
        return value.cpu().clone() if isinstance(value, Tensor) else value  # a view would be pickled with its base

    box: list[Any] = [{key: announced(key, value) for key, value in batch.items()}, batch.undeclared]
    dist.broadcast_object_list(box, group=group, group_src=0)
    values, batch.undeclared = box

    def receive(key: str, value: object) -> object:
        if not isinstance(value, _Announced):
            return value
        tensor = torch.empty(value.shape, dtype=value.dtype, device=torch.cuda.current_device())
        if not rank_in(group):
            tensor.copy_(batch[key], non_blocking=True)
        dist.broadcast(tensor.view(torch.uint8), group=group, group_src=0)  # no backend has every dtype
        return tensor

    return lambda left_out: batch.updated(
        {key: None if key in left_out else receive(key, value) for key, value in values.items()}
    )


def copied(batch: MicroBatch) -> MicroBatch:
    """An iterator may refill its tensors with the next micro-batch, while this one still waits."""

    def copy(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, pin_memory=tensor.is_pinned()).copy_(tensor)

    return batch.updated({key: copy(value) for key, value in batch.items() if isinstance(value, Tensor)})
