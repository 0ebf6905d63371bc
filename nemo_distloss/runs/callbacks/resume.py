"""Chooses the checkpoint that a run starts from, and has it vetted before it is loaded."""

from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.io.pl import ckpt_to_weights_subdir

from nemo_distloss._errors import is_refusal
from nemo_distloss._storable import storable
from nemo_distloss.distributed.collectives import gather_objects
from nemo_distloss.models.checkpoint.vetting import check_common, check_entries, check_index
from nemo_distloss.runs.callbacks.folder import leaving_on_error, out_dir
from nemo_distloss.runs.callbacks.loop import use_our_loops
from nemo_distloss.runs.config.layout import check_layout, sizes_of
from nemo_distloss.runs.config.preflight import check_nothing_was_lost
from nemo_distloss.runs.config.schema import Parallel
from nemo_distloss.runs.store.checkpoints import last_checkpoint


def vet(weights: Path, trusted: bool, prefix: str = "") -> None:
    """Each rank reads a share of the entries whose keys start with ``prefix``, and all raise what any has found."""
    problem = None
    try:
        entries = [
            entry for entry in check_index(weights, trusted) if entry.key.startswith(prefix) or not entry.is_tensor
        ]
        check_entries(entries[dist.get_rank() :: dist.get_world_size()], trusted)
        check_common(weights, trusted)
    except ValueError as error:
        if not is_refusal(error):
            raise
        problem = str(error)
    problems = gather_objects(problem, dist.group.WORLD)
    if any(problems):
        raise ValueError(next(filter(None, problems)))


class Vetting(pl.Callback):
    def __init__(self, checkpoint: str | Path, trusted: bool) -> None:
        self.weights = Path(ckpt_to_weights_subdir(checkpoint, is_saving=False))
        self.trusted = trusted

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        vet(self.weights, self.trusted, "" if trainer.ckpt_path else "module.")


@storable
@dataclass(kw_only=True)
class Resume(nl.AutoResume):
    """Passes over an unfinished checkpoint where NeMo's would stop, and checks the layout before ranks start.

    ``source`` is a checkpoint that the run reads by other means than ``restore_config``.
    """

    source: str | None = None
    trusted: bool = False

    def setup(self, trainer: nl.Trainer, model: llm.GPTModel = None) -> None:
        with leaving_on_error(trainer):
            _check_built_layout(trainer.strategy, trainer.num_devices * trainer.num_nodes, model.config)
            check_nothing_was_lost(out_dir())
            super().setup(trainer, model)
            use_our_loops(trainer)
            if checkpoint := trainer.ckpt_path or getattr(self.restore_config, "path", self.source):
                trainer.callbacks.insert(0, Vetting(checkpoint, self.trusted))

    def _find_trainer_ckpt_path(self) -> Path | None:
        return last_checkpoint(out_dir())


def _check_built_layout(strategy: nl.MegatronStrategy, ranks: int, config: TransformerConfig) -> None:
    """Again, because a source or NeMo-Run's own overrides may have changed the sizes. NeMo checks the batch."""
    tp = strategy.tensor_model_parallel_size
    pp = strategy.pipeline_model_parallel_size
    cp = strategy.context_parallel_size
    parallel = Parallel(ranks // (tp * pp * cp), tp, pp, cp, strategy.expert_model_parallel_size)
    parallel.vp = strategy.virtual_pipeline_model_parallel_size or 1
    parallel.expert_tp = strategy.expert_tensor_parallel_size or tp
    check_layout(parallel, sizes_of(vars(config)))
