"""The process groups of a run. Inside the package a group is ``None`` where there is nobody to talk to.

``"auto"`` is resolved only where a user's call comes in: by ``resolve`` for one argument, or by ``Groups``.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, TypeAlias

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
_NAMES_IN_A_COLLECTION = {"expert_tp": "expt_tp", "expert_dp": "expt_dp"}
#: What the loss of a step depends on.
STEP_GROUPS: tuple[Kind, ...] = ("tp", "cp", "pp", "dp", "dp_cp")


def _parallel_state() -> ModuleType | None:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def resolve(group: Group, kind: Kind) -> ProcessGroup | None:
    """The group to communicate over, or ``None`` if this rank is alone.

    ``"auto"`` is Megatron's group of that kind, if the program has imported and initialised
    ``parallel_state``. This module never imports Megatron itself.
    """
    if isinstance(group, str) and group == "auto":
        if (state := _parallel_state()) is None:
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
    cp_layout: str = "zigzag"  # how the CP ranks split the model's input and output

    @staticmethod
    def find(*owners: object, needed: Sequence[Kind] = ()) -> "Groups":
        """Each group from the first of these ``ProcessGroupCollection``s that has it, or else from ``parallel_state``.

        If several ranks run, those that are ``needed`` must be found. A rank that took itself to be alone would
        train on a wrong gradient.
        """
        found: dict[Kind, ProcessGroup] = {}
        for kind in _GETTERS:
            for owner in owners:
                if (group := getattr(owner, _NAMES_IN_A_COLLECTION.get(kind, kind), None)) is not None:
                    found.setdefault(kind, group)
        missing = [kind for kind in needed if kind not in found]
        if missing and dist.is_initialized() and dist.get_world_size() > 1 and _parallel_state() is None:
            raise RuntimeError(
                f"{dist.get_world_size()} ranks run, and their process groups {', '.join(missing)} cannot be found: "
                "parallel_state is not initialised, and no model's pg_collection has given them"
            )
        groups: dict[str, Any] = {kind: resolve(found.get(kind, "auto"), kind) for kind in _GETTERS}
        return Groups(**groups)

    def __reduce__(self) -> tuple[object, ...]:
        return Groups.find, ()  # a process group cannot be copied or pickled


def size_of(group: ProcessGroup | None) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else dist.get_rank(group)
