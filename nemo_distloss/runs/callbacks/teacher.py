"""The teacher of ``recipe=distill``: a second model at the run's layout, which sees each step before the student."""

import hashlib
from typing import Any

import lightning.pytorch as pl
import torch
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MegatronStep

from nemo_distloss._errors import explaining
from nemo_distloss._storable import storable
from nemo_distloss.losses import DistillationLoss
from nemo_distloss.losses.teacher_head import MOST_PADDING
from nemo_distloss.megatron import model_hidden_states
from nemo_distloss.models.family import EMBEDDING
from nemo_distloss.models.source_weights import SourceWeights
from nemo_distloss.nemo.callback import loss_callback, real_vocabulary
from nemo_distloss.nemo.step import Item, batch_of
from nemo_distloss.runs.pretrained.load import build
from nemo_distloss.runs.pretrained.source import Source, open_source

_OF_THE_STUDENT = ("bf16", "sequence_parallel", "variable_seq_lengths")


def _check_same_tokens(teacher: Source, student: llm.GPTModel) -> None:
    """The teacher may have a few further tokens, and either model further rows of padding."""
    size = real_vocabulary(student)
    sizes = f"{teacher.vocab_size} rows, and the student {size}"
    if teacher.vocab_size - size >= MOST_PADDING:
        raise ValueError(f"has another vocabulary: it has {sizes}")
    if teacher.tokenizer is None:
        if teacher.vocab_size != size:
            raise ValueError(f"has no tokenizer to show that its ids are the student's, and it has {sizes}")
        return
    theirs = teacher.tokenizer.get_vocab()
    for token, number in sorted(student.tokenizer.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if theirs.get(token) != number or number >= teacher.vocab_size:
            raise ValueError(f"has another tokenizer: the student's token {number}, {token!r}, is not its own")


def _digest(weights: SourceWeights, layers: int) -> str:
    """Of the weights that any training changes, with adapters or without."""
    names = "self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"
    keys = [key for name in names if (key := f"decoder.layers.{name}.weight") in weights]
    digest = hashlib.sha256()
    for tensor in [weights.get(EMBEDDING, ())[:1024], *(weights.get(key, (layers - 1,)) for key in keys)]:
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _with_hidden(item: Item, hidden: torch.Tensor) -> Item:
    batch = {**batch_of(item), "teacher_hidden": hidden}
    return (batch, *item[1:]) if isinstance(item, tuple) else batch


@storable
class Teacher(pl.Callback, io.IOMixin):
    """Adds ``teacher_hidden`` to each micro-batch, and gives the loss the teacher's output layer.

    A checkpoint has none of the teacher's weights, only a digest by which a resumed run knows them again.
    """

    def __init__(self, source: str, trusted: bool) -> None:
        self.source = source
        self.trusted = trusted
        self._stages: list[Any] = []
        self._digest: str | None = None

    def state_dict(self) -> dict[str, str | None]:
        return {"digest": self._digest}

    def load_state_dict(self, state_dict: dict[str, str | None]) -> None:
        self._check_digest(state_dict["digest"])

    def _check_digest(self, digest: str | None) -> None:
        if None not in (self._digest, digest) and digest != self._digest:
            raise ValueError(f"model.teacher={self.source} is no longer the model that the run began with")
        self._digest = self._digest or digest

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        """The softmax runs over the rows that both models have. Those that only one has are no tokens of the data."""
        self._opened = open_source(self.source, self.trusted)
        with explaining(f"model.teacher={self.source}"):
            _check_same_tokens(self._opened, pl_module)
        loss_callback(trainer).vocab_size = min(real_vocabulary(pl_module), self._opened.vocab_size)

    def on_fit_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        self._load(trainer, pl_module)

    def on_validation_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        if not self._stages:
            self._load(trainer, pl_module)

    def _load(self, trainer: nl.Trainer, student: llm.GPTModel) -> None:
        weights = self._opened.weights()
        given = {name: getattr(student.config, name) for name in _OF_THE_STUDENT}
        self._stages = build(self._opened, weights, False, given)
        self._check_digest(_digest(weights, self._stages[0].config.num_layers))
        for stage in self._stages:
            stage.requires_grad_(False)
        for loss in loss_callback(trainer).formulas:
            assert isinstance(loss, DistillationLoss)
            loss.teacher_weight = self._stages[-1]

    def on_megatron_microbatches_start(self, step: MegatronStep) -> None:
        items = [next(step.data) for _ in range(step.num_microbatches)]
        hidden = model_hidden_states(self._stages, [batch_of(item) for item in items])
        step.data = map(_with_hidden, items, hidden)
