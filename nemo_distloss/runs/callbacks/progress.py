"""Writes a run's metrics, shows its progress, and sums it up."""

import json
import math
import time
from collections.abc import Iterator

import lightning.pytorch as pl
from megatron.core.transformer import TransformerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_distloss._console import say
from nemo_distloss._files import write_whole
from nemo_distloss._storable import storable
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.kernels.backends import select
from nemo_distloss.losses import RankingLoss
from nemo_distloss.megatron.moe.settings import loss_weights
from nemo_distloss.models.hub.embedder import Embedder
from nemo_distloss.models.layers.lora import LoraModel
from nemo_distloss.models.layers.specs import moe_options
from nemo_distloss.nemo.callback import loss_callback
from nemo_distloss.runs.callbacks.folder import out_dir
from nemo_distloss.runs.callbacks.plot import plot_run
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import last_checkpoint

_SHOWN = ("loss", "grad_norm", "accuracy", "sop_accuracy", "reward_accuracy", "mrr", "moe/aux_loss", "moe/dropped")
_KERNELS = {"cpu": "C++", "triton": "Triton", "torch": "plain torch"}
_QUIET_SECONDS = 30


def _pools(trainer: nl.Trainer, config: TransformerConfig) -> Iterator[str]:
    """What couples examples, and so must stay the same for two layouts to agree."""
    size = trainer.datamodule.micro_batch_size
    ranks = size_of(loss_callback(trainer).groups.dp)
    loss = loss_callback(trainer).formula
    if isinstance(loss, RankingLoss) and loss.in_batch:
        examples = trainer.datamodule.global_batch_size if loss.pool == "step" else size * (ranks if loss.gather else 1)
        yield f"In-batch negatives pool {examples} examples."
    if not config.num_moe_experts:
        return
    weights = loss_weights(config)
    capacity = ", and capacity each rank's own tokens" if config.moe_expert_capacity_factor else ""
    if moe_options(config).get("exact_balance"):
        yield f"The balance loss pools the whole step{capacity}."
    elif "global_aux_loss" in weights:
        yield f"The balance loss pools the step's micro-batches so far{capacity}."
    elif "aux_loss" in weights:
        sequences = size * (ranks if moe_options(config)["balance_over_dp"] else 1)
        yield f"The balance loss pools {sequences} sequences{capacity}."
    elif "seq_aux_loss" in weights:
        yield f"The balance loss pools one sequence{capacity}."
    else:
        yield "There is no balance loss." + " Capacity pools each rank's own tokens." * bool(capacity)


def _embeddings(embedder: Embedder) -> Iterator[str]:
    """How texts are embedded in training, and where the export will differ from that, as its source does."""
    yield f"Embeddings use {embedder.pooling} pooling."
    for role in ("query", "document"):
        if name := embedder.prompt_name(role):
            in_use = f" Give the export prompt_name={name!r} for it." * (name != role)
            yield f"The {role} prompt is {embedder.prompt(role)!r}.{in_use}"
    similarity = embedder.model_config.get("similarity_fn_name") or "cosine"
    if similarity != "cosine" and not embedder.normalizes:
        yield f"Training is on cosines, while the export is still scored by {similarity}."
    if width := embedder.model_config.get("truncate_dim"):
        yield f"The export keeps {width} dimensions. To train those, put that number in loss.matryoshka_dims."


def _set_later_steps_aside(first: int) -> None:
    """Those after the checkpoint are about to run again."""
    for name in (files.METRICS, files.VALIDATION):
        rows = files.read_lines(out_dir() / name)
        later = [row for row in rows if row["step"] >= first]
        aside = out_dir() / "logs" / f"superseded-{name}"
        for row in later:
            files.append_line(aside, row)
        write_whole(out_dir() / name, "".join(json.dumps(row) + "\n" for row in rows if row["step"] < first))
        if later and name == files.METRICS:
            say(f"Steps {first} to {later[-1]['step']} have no checkpoint. They run again, and move to {aside}.")


@storable
class Progress(pl.Callback, io.IOMixin):
    def __init__(self) -> None:
        self._started = self._shown = self._lr = 0.0

    def on_train_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        for pool in _pools(trainer, pl_module.config):
            say(pool)
        if getattr(pl_module.config, "pooled", False):
            say(" ".join(_embeddings(Embedder.of(pl_module.config.embedder))))
        if isinstance(pl_module, LoraModel):
            experts = " The experts and their routers are not adapted." if pl_module.config.num_moe_experts else ""
            say(f"LoRA of rank {pl_module.lora['rank']} trains, and all other weights are frozen.{experts}")
        if 0 < trainer.global_step < trainer.max_steps:
            say(f"Resuming at step {trainer.global_step} from {last_checkpoint(out_dir())}.")
        if trainer.is_global_zero:
            _set_later_steps_aside(trainer.global_step)

    def on_train_batch_start(self, trainer: nl.Trainer, *_: object) -> None:
        self._started = time.monotonic()
        self._lr = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: nl.Trainer, *_: object) -> None:
        step = trainer.global_step - 1
        now = time.monotonic()
        metrics = dict(loss_callback(trainer).metrics)
        row = {"step": step, "loss": metrics.pop("loss"), "grad_norm": float(trainer.callback_metrics["grad_norm"])}
        row |= metrics | {"lr": self._lr, "seconds": now - self._started}
        if not math.isfinite(row["grad_norm"]):
            raise FloatingPointError(f"step {step} is not finite: grad_norm = {row['grad_norm']}")
        if trainer.is_global_zero:
            files.append_line(out_dir() / files.METRICS, row)
        last = trainer.global_step == trainer.max_steps
        if last or step % max(1, trainer.max_steps // 10) == 0 or now - self._shown > _QUIET_SECONDS:
            self._shown = now
            figures = "  ".join(f"{name} {row[name]:.4f}" for name in _SHOWN if name in row)
            say(f"step {step:>{len(str(trainer.max_steps))}}/{trainer.max_steps}  {figures}")
        trainer.should_stop |= last  # which also makes Lightning validate once more

    def on_validation_end(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        metrics = loss_callback(trainer).validation_metrics
        if trainer.is_global_zero and not trainer.sanity_checking:
            files.append_line(out_dir() / files.VALIDATION, {"step": trainer.global_step - 1, **metrics})
            say("  ".join(f"val_{name} {metrics[f'val_{name}']:.4f}" for name in _SHOWN if f"val_{name}" in metrics))

    def on_fit_end(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        rows = files.read_lines(out_dir() / files.METRICS) if trainer.is_global_zero else []
        if not rows:
            return
        if not self._started:
            say(f"This run has already done {trainer.global_step} steps; raise trainer.max_steps to go on.")
        plot_run(rows, files.read_lines(out_dir() / files.VALIDATION), out_dir() / "loss.png")
        warm = rows[1:] or rows
        speed = sum(row["tokens"] for row in warm) / sum(row["seconds"] for row in warm)
        say(f"Loss {rows[0]['loss']:.4f} -> {rows[-1]['loss']:.4f} in {len(rows)} steps, {speed:,.0f} tokens a second.")
        say(f"Kernel: {_KERNELS[select(trainer.strategy.root_device)[0]]}.")
        say(f"Files: {out_dir()}/ has {files.METRICS}, loss.png, checkpoints/ and logs/.")
