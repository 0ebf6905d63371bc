"""Finds the tokens of a verl batch that are scored, and lays values out as verl lays out the labels."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.models.mcore.util import preprocess_bshd_engine, preprocess_thd_engine


@dataclass(frozen=True)
class Layout:
    """How verl pads and packs a micro-batch, and cuts it for CP."""

    is_packed: bool
    pads_for_fp8: bool
    bucket: int | None  # a packed row's length is a multiple of it
    cp_layout: str
    length: int | None  # of padded rows

    def arranged(self, values: Tensor) -> Tensor:
        """From nested ``[sequences, tokens, ...]`` to this CP rank's ``[rows, positions, ...]``, with 0 at padding."""
        if not self.is_packed:
            return preprocess_bshd_engine(values, use_fp8_padding=self.pads_for_fp8, forced_max_seqlen=self.length)[0]
        return preprocess_thd_engine(
            values, use_fp8_padding=self.pads_for_fp8, pad_to_length_bucket=self.bucket, cp_layout=self.cp_layout
        )[0]


def _over_whole_sequences(batch: TensorDict, key: str) -> Tensor:
    """A mask, flat like the values of ``input_ids``. Each of verl's forms ends where its sequence does."""
    mask = batch[key]
    ids = batch["input_ids"]
    if mask.is_nested:  # whole sequences in SFT, and responses in the V1 trainer
        lengths = mask.offsets().diff()
        values = mask.values()
    else:  # responses, padded on the right
        is_token = batch["attention_mask"][:, -mask.shape[1] :] != 0
        lengths = is_token.sum(1)
        values = mask[is_token]
    shifts = (ids.offsets()[1:] - lengths.cumsum(0)).repeat_interleave(lengths, output_size=len(values))
    places = shifts + torch.arange(len(values), device=shifts.device)
    return torch.zeros_like(ids.values(), dtype=torch.bool).index_copy_(0, places, values != 0)


def scored_tokens(batch: TensorDict, all_tokens: bool) -> Tensor:
    """True at each token whose next token is unmasked, nested like ``input_ids``.

    verl's SFT loss reads ``loss_mask``, and its policy losses ``response_mask``. A token is scored if either has it.
    """
    ids = batch["input_ids"]
    is_target = torch.full_like(ids.values(), all_tokens, dtype=torch.bool)
    for key in ("loss_mask", "response_mask"):
        if batch.get(key, None) is not None:
            is_target |= _over_whole_sequences(batch, key)
    return torch.nested.nested_tensor_from_jagged(is_target.roll(-1), ids.offsets())
