"""Refuses to teach a token through a frozen head that cannot tell it from another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# As a share of the median distance to the other rows. The row of <|im_end|> is 0.016 from its nearest in SmolLM2-135M,
# which never saw it, and 0.15 in the instruct model.
_TWIN_DISTANCE = 0.05
_ROWS_AT_ONCE = 8192


def check_learnable(head: Tensor, taught: Sequence[int], tokenizer: Any) -> None:
    """Base models leave the rows of their unused tokens equal. Such tokens then share their probability evenly."""
    rows = head[list(taught)].float()
    distances = torch.cat([torch.cdist(rows, part.float()) for part in head.split(_ROWS_AT_ONCE)], dim=1)
    twins = (distances <= _TWIN_DISTANCE * distances.median(dim=1, keepdim=True).values).sum(dim=1) - 1
    for token, count in zip(taught, twins.tolist(), strict=True):
        if count > 0:
            raise ValueError(
                f"LoRA cannot teach the token {tokenizer.convert_ids_to_tokens(token)} (id {token}): its row of the "
                f"frozen head all but equals {count} other{'s' * (count > 1)}, as in a base model that never used it. "
                "Train without model.lora, start from the instruct model, or do without the token in the answers "
                "and in a data.chat_template."
            )
