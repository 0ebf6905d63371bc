"""The weights that a model starts from: those of a Hugging Face model, or of a NeMo checkpoint of any layout."""

from pathlib import Path
from typing import Protocol

from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nemo_distloss.megatron.weights import Piece, drawn, fill
from nemo_distloss.models.checkpoint.weights import ADAPTER_IN, ADAPTER_OUT, read_checkpoint
from nemo_distloss.models.family import SCORE
from nemo_distloss.models.padded_heads import PaddedHeads


class SourceWeights(Protocol):
    """Whole weights, by their key and index in a Megatron checkpoint. ``hub.load.Weights`` is one."""

    def __contains__(self, key: str) -> bool: ...

    def get(self, key: str, index: tuple[int, ...]) -> Tensor: ...


class CheckpointWeights:
    """``lora_scale`` is that of the checkpoint's adapters, which are merged into its weights."""

    def __init__(self, checkpoint: Path, lora_scale: float | None) -> None:
        self._checkpoint = checkpoint
        self._tensors = read_checkpoint(checkpoint / "weights", lora_scale)

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def get(self, key: str, index: tuple[int, ...]) -> Tensor:
        if key not in self or any(at >= size for at, size in zip(index, self._tensors[key].shape, strict=False)):
            raise ValueError(f"{self._checkpoint} has nothing for our model's {key}{list(index) or ''}")
        return self._tensors[key][index]


def fill_from(model: MegatronModule, weights: SourceWeights, seed: int, heads: PaddedHeads | None = None) -> None:
    """LoRA's adapters stay as they are. A score that the source lacks is drawn from ``seed``."""

    def whole(piece: Piece) -> Tensor | None:
        if piece.key.endswith((ADAPTER_IN, ADAPTER_OUT)):
            return None
        if piece.key == SCORE and SCORE not in weights:
            return drawn(piece, model.config, seed, rows=1)
        tensor = weights.get(piece.key, piece.place)
        if heads is not None:
            tensor = heads.padded(piece.key, tensor)
        return tensor[: piece.shape[0]] if piece.by_vocabulary else tensor  # its padding may differ

    fill(model, whole)
