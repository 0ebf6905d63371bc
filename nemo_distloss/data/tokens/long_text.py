"""Tokenises a text of any length in little memory, to the tokens that one call would give.

A tokenizer needs some 250 bytes for each token that it makes. So it sees one window of the text at a time. Windows
overlap, and are joined only where both give the same tokens.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerFast

WINDOW = 2**17  # characters


class Tokens(NamedTuple):
    """Ids, and the characters of the text that each stands for."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def part(self, first: int, last: int | None, origin: int) -> "Tokens":
        return Tokens(self.ids[first:last], self.starts[first:last] + origin, self.ends[first:last] + origin)


def _tokens(tokenizer: PreTrainedTokenizerFast, text: str) -> Tokens:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2)
    return Tokens(np.array(encoded["input_ids"], np.int32), offsets[:, 0], offsets[:, 1])


def _seam(tokenizer: PreTrainedTokenizerFast, window: str, tokens: Tokens) -> tuple[int, int, int] | None:
    """Where the next window starts, how many of this one's tokens to keep, and how many of the next one's to skip."""
    margin = WINDOW // 64
    restart, kept = np.searchsorted(tokens.starts, [len(window) - 2 * margin, len(window) - margin])
    if not restart < kept < len(tokens.ids):
        return None
    start = int(tokens.starts[restart])
    again = _tokens(tokenizer, window[start:]).ids
    skipped = len(again) - len(tokens.ids[kept:])
    return (start, int(kept), skipped) if skipped >= 0 and np.array_equal(again[skipped:], tokens.ids[kept:]) else None


def tokens_of(tokenizer: PreTrainedTokenizerFast, blocks: Iterable[str]) -> Iterator[Tokens]:
    """The tokens of the joined blocks, a part at a time."""
    blocks = iter(blocks)
    text = ""
    origin = 0
    skipped = 0
    size = WINDOW
    while True:
        while len(text) <= size and (block := next(blocks, None)) is not None:
            text += block
        tokens = _tokens(tokenizer, text[:size])
        if len(text) <= size:
            yield tokens.part(skipped, None, origin)
            return
        if (seam := _seam(tokenizer, text[:size], tokens)) is None:
            size *= 2
            continue
        start, kept, next_skipped = seam
        yield tokens.part(skipped, kept, origin)
        text = text[start:]
        origin += start
        skipped = next_skipped
        size = WINDOW
