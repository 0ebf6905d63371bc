"""Where a forward step's micro-batches come from: a data iterator of whole batches, or the user's ``get_batch``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor

from nemo_distloss.distributed.groups import Groups, rank_in
from nemo_distloss.losses.batch import Batch, Field, MicroBatch
from nemo_distloss.megatron.batch.masks import without_needless_mask
from nemo_distloss.megatron.batch.nesting import reading_for
from nemo_distloss.megatron.batch.packing import as_one_row
from nemo_distloss.megatron.batch.readers import AllRead, Readers, copied, from_first_rank
from nemo_distloss.megatron.batch.slicing import padded_for_cp, this_ranks_part, with_cu_seqlens_argmin
from nemo_distloss.megatron.stacks.loops import Loop


class Loader(Protocol):
    """A micro-batch that is held on the host. Each call brings this rank's slice of it to the device."""

    def __call__(self, left_out: Collection[str] = (), /) -> MicroBatch:
        """The keys that are left out need not be sent."""


class PartlyLoaded(MicroBatch):
    """A micro-batch whose ``unread`` keys stay on the host, unless one of them is read after all."""

    def __init__(self, load: Loader, unread: Collection[str]) -> None:
        self._part = load(unread)
        super().__init__(self._part, self._part.groups, self._part.fields)
        self.whole = self._part.whole
        self._load = load
        self._left_out = {key for key in unread if key in self._part and self._part[key] is None}

    def __getitem__(self, key: str) -> Any:
        if key in self._left_out:
            whole = self._load()
            self.update({name: whole[name] for name in self._left_out})
            self._left_out.clear()
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        """With this defined, a copy such as ``{**batch}`` reads each value through ``__getitem__``."""
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else super().get(key, default)

    def on_host(self) -> MicroBatch:
        return self._part.on_host()


class BatchSource(ABC):
    @abstractmethod
    def hold(self, data_iterator: Any, core: LanguageModule, groups: Groups, loop: Loop) -> Loader:
        """Take the next micro-batch, and keep it on the host until its turn."""

    @abstractmethod
    def load(self, data_iterator: Any, core: LanguageModule, groups: Groups, loop: Loop) -> Batch:
        """Take the next micro-batch, which is to run at once."""

    @abstractmethod
    def count_work(self, batch: Batch, loop: Loop) -> None:
        """Tell the loop's FLOP count about a micro-batch that is trained on."""


class IteratorSource(BatchSource):
    """Reads whole batches, sends them to the TP ranks that have no iterator, and pads and slices them for CP.

    Args:
        keys: Those that the loss reads. So are ``fields``.
        is_for_gpt: The batch goes to ``gpt_forward``, so it gets the changes that the loop's own step would make.
        all_read: Every rank of every stage has the data.
    """

    def __init__(
        self, keys: Collection[str], fields: Mapping[str, Field], is_for_gpt: bool = True, all_read: bool = False
    ) -> None:
        self._keys = keys
        self._fields = fields
        self._is_for_gpt = is_for_gpt
        self._readers = AllRead() if all_read else Readers()

    def hold(self, data_iterator: Any, core: LanguageModule, groups: Groups, loop: Loop, copy: bool = True) -> Loader:
        readers = self._readers.of(core, data_iterator, groups)
        if readers == "none":
            loop.check_stage_without_data(core)
        reads = readers == "all" or (readers == "first" and not rank_in(groups.tp))
        read = loop.read if self._is_for_gpt else next
        with reading_for(core.config, alone=readers == "first"):
            batch = MicroBatch(read(data_iterator) if reads else {}, groups, self._fields)
        batch = padded_for_cp(as_one_row(batch), core.config)
        if self._is_for_gpt and "attention_mask" not in (*self._keys, *self._fields):
            batch = without_needless_mask(core, batch)
        if copy:
            batch = copied(batch)
        receive = from_first_rank(batch, groups.tp) if readers == "first" else partial(_without, batch)
        return lambda left_out=(): self._this_ranks_part(receive(left_out), core)

    def _this_ranks_part(self, whole: MicroBatch, core: LanguageModule) -> MicroBatch:
        self._readers.check_every_stage_knows(core, whole)
        if getattr(core, "position_embedding_type", None) == "mrope":  # which slices them itself
            whole.fields = {**whole.fields, "position_ids": Field("batch")}
        part = this_ranks_part(whole)
        part.check_declared(self._keys)
        return with_cu_seqlens_argmin(part, whole)

    def load(self, data_iterator: Any, core: LanguageModule, groups: Groups, loop: Loop) -> MicroBatch:
        return self.hold(data_iterator, core, groups, loop, copy=False)()

    def count_work(self, batch: Batch, loop: Loop) -> None:
        loop.count_work(MicroBatch.of(batch))


class UserSource(BatchSource):
    """Calls a ``get_batch`` that returns this rank's slice, on the device."""

    def __init__(self, get_batch: Callable[[Any], Batch], fields: Mapping[str, Field]) -> None:
        self._get_batch = get_batch
        self._fields = fields

    def hold(self, data_iterator: Any, core: LanguageModule, groups: Groups, loop: Loop) -> Loader:
        batch = self.load(data_iterator, core, groups, loop)
        if not isinstance(batch, Mapping):
            raise TypeError(
                "with global_aux_loss or exact_balance, get_batch must return a dict on every pipeline stage, "
                f"got a {type(batch).__name__}"
            )
        return _back_on_the_host(with_cu_seqlens_argmin(MicroBatch(batch, groups, self._fields)))

    def load(self, data_iterator: Any, core: LanguageModule, groups: Groups, loop: Loop) -> Batch:
        with reading_for(core.config):
            batch = self._get_batch(data_iterator)
        # On an earlier stage no loss reads it, so it is whatever the user's two functions agree on.
        return MicroBatch(batch, groups, self._fields) if core.post_process else batch

    def count_work(self, batch: Batch, loop: Loop) -> None:
        """The batch may have any keys, so the loop keeps its own estimate."""


def _without(batch: MicroBatch, keys: Collection[str]) -> MicroBatch:
    return batch.updated({key: None for key in keys if key in batch})


def _back_on_the_host(batch: MicroBatch) -> Loader:
    """Hold a batch that is on the device already. Its copies queue in the device's stream, so there is no host sync."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    devices = {key: tensor.device for key, tensor in tensors.items() if tensor.device.type == "cuda"}
    held = copied(_without(batch, devices)).updated({key: batch[key].to("cpu", non_blocking=True) for key in devices})

    def load(left_out: Collection[str] = ()) -> MicroBatch:
        wanted = [key for key in devices if key not in left_out]
        return _without(held, left_out).updated({key: held[key].to(devices[key], non_blocking=True) for key in wanted})

    return load
