"""Makes a GPT a reward model: one score for each token takes the place of its logits."""

from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import make_sharded_tensor_for_checkpoint
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nemo_distloss.distributed.collectives import gather_whole
from nemo_distloss.distributed.groups import resolve
from nemo_distloss.kernels.interface import stat_dtype


class ScoreLayer(nn.Module):
    """A linear layer with one output and no bias. Every TP rank holds all of it, and gets every position's score."""

    gather_output = False  # which the model reads of its output layer

    def __init__(self, like: Tensor, sequence_group: ProcessGroup | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(like.new_zeros(1, like.shape[1]))
        self.sequence_group = sequence_group
        vars(self.weight)["sequence_parallel"] = sequence_group is not None  # Megatron then adds up its gradient

    def forward(self, hidden: Tensor, **_: object) -> tuple[Tensor, None]:
        """The scores are in at least fp32, because the loss is of their small differences."""
        dtype = stat_dtype(hidden.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            scores = nn.functional.linear(hidden.to(dtype), self.weight.to(dtype))
        return gather_whole(scores, self.sequence_group), None

    def sharded_state_dict(self, prefix: str = "", *_: object, **__: object) -> dict[str, Any]:
        """Under a key of its own, so that no checkpoint's output layer is ever loaded as a score, or the reverse."""
        key = f"{prefix.removesuffix('output_layer.')}score.weight"
        return {f"{prefix}weight": make_sharded_tensor_for_checkpoint(self.weight, key)}


def _scores(_: Tensor, scores: Tensor) -> Tensor:
    return scores.transpose(0, 1)


def add_score_layer(core: GPTModel) -> None:
    """The model then returns ``[rows, positions, 1]``, with labels or without. Its embeddings must not be tied."""
    config = core.config
    if getattr(config, "mtp_num_layers", None):
        raise ValueError("a reward model has no logits for multi-token prediction, so mtp_num_layers must be None")
    config.is_reward_model = True
    if core.post_process:
        group = resolve(core.pg_collection.tp, "tp") if config.sequence_parallel else None
        core.output_layer = ScoreLayer(core.output_layer.weight, group)
        core.compute_language_model_loss = _scores
