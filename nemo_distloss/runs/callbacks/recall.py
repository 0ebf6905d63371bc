"""Recall of an embedding model on the held-out queries, before and after training."""

import json
from collections import defaultdict

import lightning.pytorch as pl
import torch
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_distloss._console import say
from nemo_distloss._files import write_whole
from nemo_distloss._storable import storable
from nemo_distloss.data.samples.triplets import text_id
from nemo_distloss.nemo.predict import predict
from nemo_distloss.runs.callbacks.folder import out_dir


def recall(trainer: nl.Trainer) -> dict[str, float]:
    """Each query searches the distinct positives and negatives of all held-out examples, less its other positives."""
    data = trainer.datamodule
    rows = predict(trainer, data.held_out, lambda _, output: output, "Recall").unflatten(1, (data.rows, -1))
    examples = [data.sample(index) for index in data.held_out]
    texts = [example.texts for example in examples]
    documents = {
        text_id(text): embedding
        for example, embeddings in zip(texts, rows, strict=True)
        for text, embedding in zip(example[1:], embeddings[1:], strict=True)
        if len(text)
    }
    places = {document: place for place, document in enumerate(documents)}
    scores = rows[:, 0] @ torch.stack(list(documents.values())).T
    positives: dict[int, list[int]] = defaultdict(list)
    for example in examples:
        positives[text_id(example.texts[0])] += [places[each] for each in example.positive_ids if each in places]
    own = [[places[example.positive_ids[0]]] for example in examples]
    is_ahead = scores >= scores.gather(1, torch.tensor(own))
    for row, example in zip(is_ahead, examples, strict=True):
        row[positives[text_id(example.texts[0])]] = False
    ranks = 1 + is_ahead.sum(1)
    recalls = {f"recall@{k}": (ranks <= k).double().mean().item() for k in (1, 10)}
    return recalls | {"queries": len(ranks), "documents": len(documents)}


@storable
class Recall(pl.Callback, io.IOMixin):
    """Says it, and keeps it in ``recall.json``."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, float]] = {}

    def state_dict(self) -> dict[str, dict[str, float]]:
        return self._found

    def load_state_dict(self, state_dict: dict[str, dict[str, float]]) -> None:
        self._found = dict(state_dict)

    def _measure(self, trainer: nl.Trainer, when: str) -> None:
        if not trainer.datamodule.held_out:
            return
        found = self._found[when] = recall(trainer)
        if trainer.is_global_zero:
            write_whole(out_dir() / "recall.json", json.dumps(self._found, indent=2))
        say(
            f"Recall {when} training: {found['recall@1']:.3f} at 1 and {found['recall@10']:.3f} at 10, "
            f"for {found['queries']} held-out queries among {found['documents']} documents."
        )

    def on_train_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        if not trainer.global_step:
            self._measure(trainer, "before")

    def on_train_end(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        self._measure(trainer, "after")
