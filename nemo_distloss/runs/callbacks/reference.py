"""DPO's reference log-probs: computed once, by the policy itself before its first update."""

import hashlib

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_distloss._console import say
from nemo_distloss._storable import storable
from nemo_distloss.distributed.collectives import gather_objects
from nemo_distloss.losses.preference.loss import answer_log_probs
from nemo_distloss.nemo.callback import loss_callback
from nemo_distloss.nemo.predict import predict
from nemo_distloss.runs.callbacks.first_weights import restore_first_weights
from nemo_distloss.runs.callbacks.folder import out_dir
from nemo_distloss.runs.callbacks.resume import Vetting
from nemo_distloss.runs.store.files import read_record
from nemo_distloss.runs.store.reference_file import REFERENCE, StoredReference, read_reference, write_reference


def _weights_digest(trainer: nl.Trainer) -> str:
    digest = hashlib.sha256()
    for chunk in trainer.strategy.megatron_parallel:
        for parameter in chunk.parameters():
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    everyone = gather_objects(digest.hexdigest(), dist.group.WORLD)
    return hashlib.sha256(" ".join(sorted(set(everyone))).encode()).hexdigest()


def _needs_reference(trainer: nl.Trainer) -> bool:
    return getattr(loss_callback(trainer).formula, "needs_reference", False)


def _origin(trainer: nl.Trainer, weights: str | None) -> dict[str, str]:
    data = trainer.datamodule
    return {"tokens": data.identity["content"], "tokenizer": data.tokenizer.digest, "weights": str(weights)}


def _compute(trainer: nl.Trainer, origin: dict[str, str]) -> None:
    data = trainer.datamodule
    path = out_dir() / REFERENCE
    data.reference = predict(trainer, range(data.num_samples()), answer_log_probs, "Reference log-probs")
    if trainer.is_global_zero:
        _, prompt, answers = data.sample(0)
        first_pair = [torch.from_numpy(part) for part in (prompt, *answers)]
        write_reference(path, StoredReference(data.reference, origin, first_pair))
    trainer.strategy.barrier()
    say(f"Computed the reference log-probs of {len(data.reference):,} pairs, and stored them in {path}.")


@storable
class Reference(pl.Callback, io.IOMixin):
    """The file names the tokens and the weights that made it, and each checkpoint names the same weights."""

    def __init__(self) -> None:
        self._weights: str | None = None

    def state_dict(self) -> dict[str, str | None]:
        return {"weights": self._weights}

    def load_state_dict(self, state_dict: dict[str, str | None]) -> None:
        self._weights = state_dict["weights"]

    def on_fit_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        """A run that resumes on other tokens gets their reference here, before its checkpoint is loaded."""
        if not (trainer.ckpt_path and _needs_reference(trainer)):
            return
        data = trainer.datamodule
        stored = read_reference(out_dir() / REFERENCE)
        if stored is None or stored.origin.get("tokens") == data.identity["content"]:
            return
        if data.own_reference() is not None:
            return
        trusted = any(callback.trusted for callback in trainer.callbacks if isinstance(callback, Vetting))
        restore_first_weights(trainer, read_record(out_dir()), stored, trusted)
        _compute(trainer, _origin(trainer, stored.origin.get("weights")))

    def on_train_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        data = trainer.datamodule
        path = out_dir() / REFERENCE
        if not _needs_reference(trainer):
            return
        if (own := data.own_reference()) is not None:
            say("The reference log-probs are those in the data file.")
            data.reference = own
            return
        if not trainer.global_step:
            self._weights = _weights_digest(trainer)
        origin = _origin(trainer, self._weights)
        try:
            stored = read_reference(path)
        except ValueError:
            if trainer.global_step:
                raise
            stored = None  # it can still be made again
        data.reference = stored.log_probs if stored and stored.origin == origin else None
        trainer.strategy.barrier()  # every rank has looked before the first one writes
        if data.reference is not None:
            return
        if trainer.global_step:
            raise ValueError(
                f"{path} is missing, or was made from other data or weights. The policy has been trained, so it "
                "cannot stand in for the reference: restore the file, or start again in another out_dir."
            )
        _compute(trainer, origin)
