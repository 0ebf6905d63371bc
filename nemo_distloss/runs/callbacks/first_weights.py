"""Puts the weights that a run began with back into its model, where DPO's reference must be computed again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from nemo import lightning as nl

from nemo_distloss._console import say
from nemo_distloss.data.samples.preference import Sample
from nemo_distloss.losses.preference.loss import answer_log_probs
from nemo_distloss.models.checkpoint.context import adapter_scale, read_context
from nemo_distloss.nemo.predict import predict
from nemo_distloss.runs.callbacks.resume import vet
from nemo_distloss.runs.callbacks.seeding import Seeding
from nemo_distloss.runs.config.evaluation import found_again
from nemo_distloss.runs.store.checkpoints import nemo_checkpoint
from nemo_distloss.runs.store.reference_file import StoredReference


def _seeding(record: Mapping[str, Any], trusted: bool) -> Seeding:
    seed = record["data"]["seed"]
    source = found_again(record["source_checkpoint"] or record["model"]["source"], record)
    if source is None or (checkpoint := nemo_checkpoint(Path(source))) is None:
        if source is not None and record["source_checkpoint"]:
            raise ValueError(f"DPO's reference for other tokens needs {source}, which the run began with")
        return Seeding(seed, source)
    vet(checkpoint / "weights", trusted, "module.")
    return Seeding(seed, checkpoint=str(checkpoint), lora_scale=adapter_scale(read_context(checkpoint)["model"]))


def _check(trainer: nl.Trainer, record: Mapping[str, Any], stored: StoredReference | None) -> None:
    """The source may have been replaced, or trained further."""
    if stored is None or not stored.first_pair:
        say("The reference is the run's starting model, which this run gives no way to check for changes.")
        return
    prompt, chosen, rejected = (part.numpy() for part in stored.first_pair)
    pair = Sample(0, prompt, (chosen, rejected))
    found = predict(trainer, [0], answer_log_probs, "Checking the reference", lambda _: pair)[0]
    was_exact = not (trainer.lightning_module.config.bf16 or record["trainer"]["bf16"])
    if not torch.allclose(found, stored.log_probs[0], rtol=1e-4 if was_exact else 3e-2, atol=1e-4):
        source = record["model"]["source"] or "the model that its seed draws here"
        raise ValueError(f"{source} is no longer the model that the run began with, so it is not DPO's reference")


def restore_first_weights(
    trainer: nl.Trainer, record: Mapping[str, Any], stored: StoredReference | None, trusted: bool
) -> None:
    """``stored`` is the run's own reference, by whose first pair those weights are known again."""
    _seeding(record, trusted).set_weights(trainer)
    _check(trainer, record, stored)
