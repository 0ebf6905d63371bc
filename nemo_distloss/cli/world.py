"""Joins a rank of ``check`` or ``bench`` to the others: on NCCL if there are GPUs, and otherwise on gloo."""

import os

import torch
import torch.distributed as dist

from nemo_distloss.distributed.loopback import loopback_store


def local_device() -> torch.device:
    gpus = torch.cuda.is_available() and torch.cuda.device_count()
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")


def world_store() -> dist.Store | None:
    """Where the ranks meet. ``None`` is torchrun's."""
    if dist.is_torchelastic_launched():
        return None
    return loopback_store(*(int(os.environ[name]) for name in ("MASTER_PORT", "RANK", "WORLD_SIZE")))


def join_world(store: dist.Store | None, alone: bool = False, on_gloo: bool = False) -> None:
    """``on_gloo`` lets several ranks share a GPU, which NCCL refuses."""
    rank, size = (0, 1) if alone else (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if torch.cuda.is_available():
        torch.cuda.set_device(local_device())
        torch.set_float32_matmul_precision("highest")  # some containers switch TF32 on
    backend = "nccl" if torch.cuda.is_available() and not on_gloo else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def leave_world() -> None:
    """Destroy every group.

    In torch 2.7 a group's destructor holds the GIL while it waits for gloo's threads, which may need it. A backend's
    destructor does not, so the backends are freed last.
    """
    groups = dist.distributed_c10d._world.pg_map
    backends = [group._get_backend(torch.device("cpu")) for group in groups if dist.get_backend(group) == "gloo"]
    dist.destroy_process_group()
    backends.clear()
