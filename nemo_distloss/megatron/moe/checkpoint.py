"""Our stacked experts under the distributed-checkpoint keys of Megatron's own MoE layer."""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ReplicaId, ShardedObject, ShardedTensor, ShardedTensorFactory
from torch import Tensor

from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.moe import Experts

Offsets = tuple[tuple[int, int, int], ...]  # (axis, this piece, pieces) of each stacked leading axis
Metadata = dict[str, Any] | None


def _place(prefix: str, expert: int, num_experts: int, offsets: Offsets, singleton: bool) -> tuple[str, Offsets]:
    if singleton:
        return f"{prefix}{expert}.", offsets
    return prefix, (*offsets, (len(offsets), expert, num_experts))


def _factory(
    experts: Experts, name: str, prefix: str, offsets: Offsets, singleton: bool, groups: Groups
) -> ShardedTensorFactory:
    """One piece for each expert, and for each half of a SwiGLU weight."""
    rank = rank_in(groups.expert_tp)
    ranks = size_of(groups.expert_tp)
    halves = 2 if name == "fc1" and experts.activation == "swiglu" else 1
    suffix = f"linear_{name}.weight"

    @torch.no_grad()
    def build(key: str, stacked: Tensor, replica_id: ReplicaId, flattened_range: slice | None) -> list[ShardedTensor]:
        if flattened_range is not None:
            raise ValueError("our experts cannot be saved with the optimizer sharding 'fully_sharded_model_space'")
        pieces = []
        for expert, weight in zip(experts.local, stacked, strict=True):
            start, leading = _place(key.removesuffix(suffix), expert, experts.num_experts, offsets, singleton)
            axis = len(leading) + (name == "fc2")
            for half, part in enumerate(weight.chunk(halves)):
                apart = singleton and halves == 2
                split = (axis, rank, ranks) if apart else (axis, half * ranks + rank, halves * ranks)
                full_key = start + suffix + (("_w", "_v")[half] if apart else "")
                options = {"replica_id": replica_id, "prepend_axis_num": len(leading)}
                pieces.append(ShardedTensor.from_rank_offsets(full_key, part, *leading, split, **options))
        return pieces

    def merge(pieces: list[Tensor]) -> Tensor:
        return torch.cat(pieces).unflatten(0, (len(experts.local), -1))

    replica_id = (0, 0, rank_in(groups.expert_dp))
    return ShardedTensorFactory(prefix + suffix, getattr(experts, name), build, merge, replica_id)


def sharded_experts(
    experts: Experts, prefix: str, key: str, offsets: Offsets, metadata: Metadata, groups: Groups
) -> dict[str, Any]:
    """``prefix`` names the experts in the module's own state dict, and ``key`` in the checkpoint."""
    singleton = (metadata or {}).get("singleton_local_shards", False)
    state: dict[str, Any] = {
        prefix + name: _factory(experts, name, key, offsets, singleton, groups) for name in ("fc1", "fc2")
    }
    # Megatron's linear layers refuse a checkpoint that lacks their (empty) extra state.
    replica_id = (0, rank_in(groups.expert_tp), rank_in(groups.expert_dp))
    for expert in experts.local:
        start, leading = _place(key, expert, experts.num_experts, offsets, singleton)
        _, at, shape = zip(*leading, strict=True) if leading else ((), (0,), (1,))
        for name in ("fc1", "fc2"):
            entry = ShardedObject(f"{start}linear_{name}._extra_state", None, shape, at, replica_id)
            state[f"{prefix}{expert}.{name}._extra_state"] = entry
    return state


def drop_extra_state(_: Experts, state: dict[str, Any], prefix: str, *__: object) -> None:
    """A ``load_state_dict`` pre-hook that takes those entries out again."""
    for name in [name for name in state if name.startswith(prefix) and name.endswith("._extra_state")]:
        del state[name]
