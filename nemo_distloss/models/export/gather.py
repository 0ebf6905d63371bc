"""Brings a parallel model's weights to the first rank, whole and as a checkpoint has them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_distloss.distributed.collectives import gather_objects
from nemo_distloss.megatron.weights import Piece, pieces


def _empty_tensors(everyone: Sequence[Sequence[Piece]]) -> dict[str, Tensor]:
    by_key: dict[str, list[Piece]] = {}
    for piece in (piece for of_rank in everyone for piece in of_rank):
        by_key.setdefault(piece.key, []).append(piece)
    tensors = {}
    for key, found in by_key.items():
        stacked = [1 + max(axis) for axis in zip(*(piece.place for piece in found), strict=True)]
        tensors[key] = torch.empty(*stacked, *found[0].shape, dtype=found[0].data.dtype, device="cpu")
    return tensors


def _first_copies(everyone: Sequence[Sequence[Piece]]) -> list[tuple[int, int, Piece]]:
    """Each piece once, with the lowest rank that holds it and its place among that rank's."""
    found: dict[object, tuple[int, int, Piece]] = {}
    for holder, of_holder in enumerate(everyone):
        for number, piece in enumerate(of_holder):
            found.setdefault((piece.key, piece.place, *(span.start for span in piece.region)), (holder, number, piece))
    return list(found.values())


def _received(piece: Piece, holder: int) -> Tensor:
    data = piece.data.new_empty(piece.data.shape, device=torch.cuda.current_device())
    dist.recv(data, holder)
    return data


@torch.no_grad()
def whole_weights(stages: Sequence[nn.Module]) -> dict[str, Tensor]:
    """On the host of the first rank, and nothing on the others. One piece at a time passes through the device."""
    ours = [piece for stage in stages for piece in pieces(stage)]
    described = [piece._replace(data=torch.empty_like(piece.data, device="meta")) for piece in ours]
    everyone = gather_objects(described, dist.group.WORLD)
    rank = dist.get_rank()
    tensors = {} if rank else _empty_tensors(everyone)
    for holder, number, piece in _first_copies(everyone):
        if rank == 0:
            data = _received(piece, holder) if holder else ours[number].data
            tensors[piece.key][piece.place][piece.region] = data
        elif rank == holder:
            dist.send(ours[number].data.contiguous(), 0)
    return tensors
