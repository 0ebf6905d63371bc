"""Writes a run's ``run.json``: what must stay the same for it to resume, and what its export needs."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import fiddle as fdl
import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io
from nemo.lightning.pytorch.callbacks import PEFT

from nemo_distloss import _console
from nemo_distloss._files import whole_folder, write_whole
from nemo_distloss._storable import storable
from nemo_distloss.data.indexed import IndexedData, corpus_prefixes
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.data.tokens.store import fingerprint
from nemo_distloss.models.export.model import Origin
from nemo_distloss.models.hub.config import GENERATION
from nemo_distloss.models.layers.lora import LoraModel
from nemo_distloss.models.layers.reward import RewardModel
from nemo_distloss.models.settings import settings_of
from nemo_distloss.nemo.callback import loss_callback, real_vocabulary
from nemo_distloss.runs.callbacks.folder import out_dir
from nemo_distloss.runs.callbacks.teacher import Teacher
from nemo_distloss.runs.config.source import origin_of_source
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.tokens import has_other_rules

_OPTIMIZER_SETTINGS = ("lr", "weight_decay", "clip_grad", "bf16", "use_distributed_optimizer")


def _model_identity(model: llm.GPTModel) -> dict[str, Any]:
    lora = model.lora if isinstance(model, LoraModel) else None
    kind = {"lora": lora, "reward": isinstance(model, RewardModel)}
    return settings_of(model.config) | kind | {"vocab_size": real_vocabulary(model)}


def data_identity(data: Any) -> dict[str, Any]:
    if isinstance(data, Samples):
        return {"class": type(data).__name__, "inputs": data.inputs_digest, **data.identity}
    names = "seq_length", "global_batch_size", "seed", "build_kwargs"
    # IndexedData reads what its base class reads, which is the class that earlier runs have recorded.
    kind = "PreTrainingDataModule" if isinstance(data, IndexedData) else type(data).__name__
    identity = {"class": kind} | {name: getattr(data, name, None) for name in names}
    prefixes = corpus_prefixes(data)
    identity["content"] = [fingerprint(Path(f"{p}.{kind}")) for p in prefixes for kind in ("bin", "idx")]
    return identity | ({"index": data.index_digest} if isinstance(data, IndexedData) else {})


def _data_arguments(data: Any) -> dict[str, Any] | None:
    """For ``show``, before the run has a checkpoint that describes them."""
    if not isinstance(data, Samples | IndexedData):
        return None
    arguments = fdl.ordered_arguments(vars(data)["__io__"])
    return {name: value for name, value in arguments.items() if name != "tokenizer"}


def _check_goes_on(stored: dict[str, Any], identity: dict[str, dict[str, Any]], data_path: str | None) -> None:
    is_tokenised_anew = has_other_rules(out_dir(), stored, identity["data"], data_path)
    passed_over = ("inputs", "content", "samples") if is_tokenised_anew else ("inputs",)
    files.check_same_run(out_dir(), stored, identity, passed_over)
    if is_tokenised_anew:
        _console.say("This release tokenises by other rules, so the run's tokens may differ from those it began with.")


@storable
class RunRecord(pl.Callback, io.IOMixin):
    """Writes down what defines the run, and refuses a folder that holds another. The layout is no part of that.

    ``notes`` are written too, and may change.
    """

    def __init__(
        self,
        recipe: str,
        source: str | None,
        family: str | None = None,
        run_format: int = 1,
        started: str | None = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        self.recipe = recipe
        self.source = source
        self.family = family
        self.run_format = run_format
        self.started = started
        self.notes = notes or {}

    def _origin(self, data: Any, model: llm.GPTModel) -> Origin:
        origin = origin_of_source(self.source, self.run_format) if self.source else Origin(model_type=self.family)
        if model.config.generation_config is not None:  # NeMo's importers keep it
            origin.files.setdefault(GENERATION, model.config.generation_config.to_diff_dict())
        chat = data.store.chat if isinstance(data, Samples) else {}
        origin.chat_template = chat.get("template", origin.chat_template)
        ends = chat.get("end_ids") or [model.tokenizer.tokenizer.eos_token_id]
        origin.stop_tokens += [end for end in ends if end not in (None, *origin.stop_tokens)]
        return origin

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        if any(isinstance(callback, PEFT) for callback in trainer.callbacks):
            raise ValueError("our recipes take LoRA as the override model.lora.rank, and not as NeMo's peft argument")
        loss = loss_callback(trainer).formula
        optim = pl_module.optim
        settings: dict[str, Any] = dataclasses.asdict(loss) if dataclasses.is_dataclass(loss) else {}
        teacher = next((callback.source for callback in trainer.callbacks if isinstance(callback, Teacher)), None)
        identity = {
            "model": _model_identity(pl_module) | {"source": self.source, "teacher": teacher},
            "loss": {"class": type(loss).__name__, **settings},
            "data": data_identity(trainer.datamodule),
            "trainer": {name: getattr(optim.config, name) for name in _OPTIMIZER_SETTINGS}
            | {name: getattr(optim.lr_scheduler, name, None) for name in ("warmup_steps", "min_lr")},
        }
        if stored := files.started_run(out_dir()):
            _check_goes_on(stored, identity, getattr(trainer.datamodule, "path", None))
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            origin = self._origin(trainer.datamodule, pl_module)
            head = {"format": self.run_format, "recipe": self.recipe, "started": self.started, **self.notes}
            head |= {"working_directory": str(Path.cwd()), "max_steps": trainer.max_steps}
            head |= {
                "data_arguments": _data_arguments(trainer.datamodule),
                "first_tokens": stored["first_tokens"] if stored else identity["data"]["content"],
            }
            record = head | identity | {"origin": dataclasses.asdict(origin)}
            with whole_folder(out_dir() / "tokenizer") as folder:
                saved = pl_module.tokenizer.tokenizer.save_pretrained(folder)
                record["tokenizer_files"] = [path.name for path in map(Path, saved) if path.exists()]
            write_whole(out_dir() / files.RECORD, json.dumps(record, indent=2, default=str))
            try:
                origin.target(identity["model"])
            except ValueError as error:
                _console.say(f"This run cannot be exported: {error}.")
