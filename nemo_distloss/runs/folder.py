"""Ties a run to its ``out_dir``: where output goes, and from which checkpoint it resumes."""

import atexit
from pathlib import Path
from typing import Any

from megatron.core.transformer import TransformerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.utils import AppState

from nemo_distloss import _console
from nemo_distloss.runs import files
from nemo_distloss.runs.schema import Parallel
from nemo_distloss.runs.validate import check_layout, sizes_of
from nemo_distloss.stored import storable


def out_dir() -> Path:
    return Path(AppState().log_dir)


@storable
class RunFolder(nl.NeMoLogger):
    """From here on, what NeMo and Megatron print goes to ``logs/``."""

    def setup(self, trainer: nl.Trainer, *args: Any, **kwargs: Any) -> AppState:
        _console.divert(Path(self.explicit_log_dir) / "logs" / f"rank-{trainer.global_rank}.log")
        atexit.register(_console.restore)
        return super().setup(trainer, *args, **kwargs)

    def _setup_file_logging(self, log_dir: Path) -> None:
        """NeMo's own log files would only repeat ours."""

    def _setup_files_to_move(self, log_dir: Path, app_state: AppState) -> None:
        app_state.files_to_move = []
        app_state.files_to_copy = self.files_to_copy  # NeMo would move the metrics aside


@storable
class Resume(nl.AutoResume):
    """Passes over an unfinished checkpoint where NeMo's would stop, and checks the layout before ranks start."""

    def setup(self, trainer: nl.Trainer, model: llm.GPTModel = None) -> None:
        with _console.restored_on_error():
            _check_built_layout(trainer.strategy, trainer.num_devices * trainer.num_nodes, model.config)
            super().setup(trainer, model)

    def _find_trainer_ckpt_path(self) -> Path | None:
        return files.last_checkpoint(out_dir())


def _check_built_layout(strategy: nl.MegatronStrategy, ranks: int, config: TransformerConfig) -> None:
    """Again, because a source or NeMo-Run's own overrides may have changed the sizes. NeMo checks the batch."""
    tp = strategy.tensor_model_parallel_size
    pp = strategy.pipeline_model_parallel_size
    cp = strategy.context_parallel_size
    parallel = Parallel(ranks // (tp * pp * cp), tp, pp, cp, strategy.expert_model_parallel_size)
    parallel.vp = strategy.virtual_pipeline_model_parallel_size or 1
    parallel.expert_tp = strategy.expert_tensor_parallel_size or tp
    check_layout(parallel, sizes_of(vars(config)))
