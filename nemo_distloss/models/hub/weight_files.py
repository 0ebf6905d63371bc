"""Reads a Hugging Face model's weights as its files hold them, before transformers ties or renames any."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from nemo_distloss.models.hub.json_files import read_json


@contextmanager
def reading_weights(name: str) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"the weights of {name} are damaged, or hold more than tensors: {cause}") from None


class WeightFiles:
    """Of a folder, or of a model on the hub. A tensor is read only when it is asked for."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._open = cache(self._opened)
        self.file_of = self._files()

    def _opened(self, file: str) -> dict[str, Tensor]:
        """Both kinds of file are memory-mapped."""
        path = cached_file(self._name, file)
        with reading_weights(self._name):
            if file.endswith(".safetensors"):
                return safetensors.torch.load_file(path)
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))

    def _files(self) -> dict[str, str]:
        for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
            if cached_file(self._name, file, _raise_exceptions_for_missing_entries=False):
                return dict.fromkeys(self._open(file), file)
            if index := read_json(self._name, f"{file}.index.json"):
                return index["weight_map"]
        raise ValueError(
            f"{self._name} has no weights: neither {SAFE_WEIGHTS_NAME} nor {WEIGHTS_NAME}, nor their shards"
        )

    def __getitem__(self, key: str) -> Tensor:
        return self._open(self.file_of[key])[key]
