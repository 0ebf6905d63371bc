"""The process groups of a run. Inside the package a group is ``None`` where there is nobody to talk to.

``"auto"`` is resolved only where a user's call comes in: by ``resolve`` for one argument, or by ``Groups.find``.
"""

import sys
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch.distributed as dist
from torch.distributed import ProcessGroup

Group: TypeAlias = ProcessGroup | Literal["auto"] | None
Kind: TypeAlias = Literal["tp", "cp", "dp", "dp_cp", "pp", "tp_cp", "tp_dp_cp", "ep", "expert_tp", "expert_dp"]

_GETTERS: dict[Kind, tuple[str, dict[str, bool]]] = {
    "tp": ("get_tensor_model_parallel_group", {}),
    "cp": ("get_context_parallel_group", {}),
    "dp": ("get_data_parallel_group", {}),
    "dp_cp": ("get_data_parallel_group", {"with_context_parallel": True}),
    "pp": ("get_pipeline_model_parallel_group", {}),
    "tp_cp": ("get_tensor_and_context_parallel_group", {}),
    "tp_dp_cp": ("get_tensor_and_data_parallel_group", {"with_context_parallel": True}),
    "ep": ("get_expert_model_parallel_group", {}),
    "expert_tp": ("get_expert_tensor_parallel_group", {}),
    "expert_dp": ("get_expert_data_parallel_group", {}),
}


def resolve(group: Group, kind: Kind) -> ProcessGroup | None:
    """The group to communicate over, or ``None`` if this rank is alone.

    ``"auto"`` is Megatron's group of that kind, if the program has imported and initialised
    ``parallel_state``. This module never imports Megatron itself.
    """
    if isinstance(group, str) and group == "auto":
        state = sys.modules.get("megatron.core.parallel_state")
        if state is None or not state.model_parallel_is_initialized():
            return None
        getter, arguments = _GETTERS[kind]
        group = getattr(state, getter)(**arguments)
    if group is None:
        return None
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"a group must be a ProcessGroup that holds this rank, None or 'auto', got {group!r}")
    return group if dist.get_world_size(group) > 1 else None


@dataclass(frozen=True)
class Groups:
    """The groups that adapters, losses and layers share. They are found once, and passed down."""

    tp: ProcessGroup | None
    cp: ProcessGroup | None
    dp: ProcessGroup | None
    pp: ProcessGroup | None
    dp_cp: ProcessGroup | None
    tp_cp: ProcessGroup | None
    tp_dp_cp: ProcessGroup | None
    ep: ProcessGroup | None
    expert_tp: ProcessGroup | None
    expert_dp: ProcessGroup | None

    @staticmethod
    def find() -> "Groups":
        return Groups(**{kind: resolve("auto", kind) for kind in _GETTERS})

    def __reduce__(self) -> tuple[object, ...]:
        return Groups.find, ()  # a process group cannot be copied or pickled


def size_of(group: ProcessGroup | None) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else dist.get_rank(group)
