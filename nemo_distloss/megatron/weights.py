"""Sets a parallel model's weights from whole tensors, so that the result does not depend on the layout.

A weight is named by its key in Megatron's distributed checkpoints and by its place along the stacked
leading axes there: the layer, then the expert.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import Tensor


class Piece(NamedTuple):
    """The part of one whole weight that this rank holds."""

    key: str
    place: tuple[int, ...]
    shape: tuple[int, ...]  # of the whole weight
    region: tuple[slice, ...]
    data: Tensor  # a view of the parameter
    by_vocabulary: bool  # its rows are tokens, and may be padded


def pieces(model: MegatronModule) -> Iterator[Piece]:
    for entry in model.sharded_state_dict().values():
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            if isinstance(shard, ShardedTensor):
                stacked = shard.prepend_axis_num
                offset = shard.global_offset
                region = tuple(slice(at, at + n) for at, n in zip(offset[stacked:], shard.data.shape, strict=True))
                shape = tuple(shard.global_shape[stacked:])
                yield Piece(shard.key, tuple(offset[:stacked]), shape, region, shard.data, shard.allow_shape_mismatch)


@torch.no_grad()
def fill(model: MegatronModule, whole: Callable[[Piece], Tensor | None]) -> None:
    """Copy each piece from ``whole(piece)``, unless that is ``None``. Padding rows become 0."""
    for piece in pieces(model):
        tensor = whole(piece)
        if tensor is None:
            continue
        padded = piece.by_vocabulary and len(tensor) <= piece.shape[0] and tensor.shape[1:] == piece.shape[1:]
        if tensor.shape != piece.shape and not padded:
            raise ValueError(f"{piece.key} must have shape {piece.shape}, got {tuple(tensor.shape)}")
        part = tensor[piece.region]
        piece.data[: len(part)].copy_(part)
        piece.data[len(part) :].zero_()


def drawn(piece: Piece, config: TransformerConfig, seed: int, rows: int) -> Tensor:
    """A matrix whole, from its name and the seed. Megatron's own draws depend on TP and PP."""
    device = piece.data.device
    is_output = piece.key.endswith(("proj.weight", "fc2.weight"))
    method = config.output_layer_init_method if is_output else config.init_method
    tensor = torch.empty(rows, *piece.shape[1:], device=device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(zlib.crc32(f"{seed} {piece.key} {piece.place}".encode()))
        method(tensor)
    return tensor


def initialise(model: MegatronModule, seed: int, vocab_size: int) -> None:
    """Draw every matrix, alike at every layout. Norms and biases start constant."""

    def draw(piece: Piece) -> Tensor | None:
        rows = min(vocab_size, piece.shape[0]) if piece.by_vocabulary else piece.shape[0]
        return drawn(piece, model.config, seed, rows) if len(piece.shape) >= 2 else None

    fill(model, draw)
