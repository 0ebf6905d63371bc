"""What ``plan`` must know of a job, and how that is read from sizes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nemo_distloss._checks import SIZE_LIMIT, check_choice, check_count, check_range
from nemo_distloss._names import nearest
from nemo_distloss._numbers import round_up
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head.plan import HeadOptions

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Sizes:
    """The head of one rank, in a training step under Megatron's DDP."""

    tokens: int  # of a micro-batch, after CP's slicing
    hidden_size: int
    vocab_size: int
    tp: int = 1
    unmasked: float = 1.0  # the share of the tokens
    dtype: str = "bf16"
    grad_dtype: str = "fp32"  # of main_grad
    device: str = "gpu"
    loss: str = "masked_token"
    schedule: str = HeadOptions.schedule
    chunk_size: int | None = HeadOptions.chunk_size

    def __post_init__(self) -> None:
        for name in ("tokens", "hidden_size", "vocab_size", "tp"):
            check_count(name, getattr(self, name))
            check_range(name, getattr(self, name), 1, SIZE_LIMIT)
        Vocab(self.vocab_size)
        check_range("unmasked", self.unmasked, 0, 1)
        check_choice("dtype", self.dtype, DTYPES)
        check_choice("grad_dtype", self.grad_dtype, dict.fromkeys(["fp32", self.dtype]))
        check_choice("device", self.device, ("gpu", "cpu"))
        check_choice("loss", self.loss, ("masked_token", "bert", "dpo"))


@dataclass(frozen=True)
class Job:
    sizes: Sizes | None  # None if its loss uses no output layer
    padded_vocab_size: int = 0  # the columns of the stock head, on all TP ranks
    skip_ignored: bool = True
    is_frozen: bool = False  # the output layer's weight
    obstacle: str | None = None  # to fusing
    refused: Sequence[str] = ()
    refused_by_moe_layer: Sequence[str] | None = None  # None unless it has Megatron's own
    remarks: Sequence[str] = ()


SIZE_KEYS = {field.name: field for field in dataclasses.fields(Sizes)}


def padded(vocab_size: int, tp: int, multiple: int = 128) -> int:
    """As Megatron pads a vocabulary."""
    return round_up(vocab_size, multiple * tp)


def size_of_text(key: str, text: str) -> Any:
    kind = {str: str, float: float}.get(SIZE_KEYS[key].type, int)  # type: ignore[arg-type]
    try:
        return kind(text.strip().lower())
    except ValueError:
        raise ValueError(f"{key} must be {'a whole number' if kind is int else 'a number'}, got {text!r}") from None


def of_sizes(words: Sequence[str]) -> Job:
    values = {}
    for key, _, text in (word.lower().partition("=") for word in words):
        if key not in SIZE_KEYS:
            raise ValueError(f"there is no size {key}; the nearest is {nearest(key, SIZE_KEYS)}")
        values[key] = size_of_text(key, text)
    needed = [key for key, field in SIZE_KEYS.items() if field.default is dataclasses.MISSING]
    if missing := [key for key in needed if key not in values]:
        raise ValueError(f"plan needs {', '.join(missing)}, or else a recipe's name or the keys of train")
    sizes = Sizes(**values)
    return Job(sizes, padded(sizes.vocab_size, sizes.tp) if sizes.vocab_size % sizes.tp else sizes.vocab_size)
