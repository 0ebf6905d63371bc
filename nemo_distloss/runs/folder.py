"""Ties a run to its ``out_dir``: where output goes, what may resume there, and from which checkpoint."""

import atexit
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from megatron.core.transformer import TransformerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io
from nemo.utils import AppState

from nemo_distloss import _console
from nemo_distloss.models.family import ROPE_SCALING, loadable_families
from nemo_distloss.models.specs import balances_over_dp
from nemo_distloss.nemo.callback import loss_callback, real_vocabulary
from nemo_distloss.runs import files
from nemo_distloss.runs.schema import Model, Moe, Parallel
from nemo_distloss.runs.validate import check_layout
from nemo_distloss.stored import storable

_MODEL_SETTINGS = sorted(
    {name for family in loadable_families().values() for name in (*family.fixed, *family.settings)}
    | {*ROPE_SCALING, "pooled", "bert_binary_head", "hidden_dropout", "attention_dropout", "init_method_std"}
    | {"window_size", "rotary_interleaved", "seq_len_interpolation_factor", "num_moe_experts"}
)

_OPTIMIZER_SETTINGS = ("lr", "weight_decay", "clip_grad", "bf16", "use_distributed_optimizer")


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
    names = "num_layers", "ffn_hidden_size", "num_attention_heads", "num_query_groups"
    model = Model(**{name: getattr(config, name) for name in names})
    model.moe = Moe(config.num_moe_experts) if config.num_moe_experts else None
    check_layout(parallel, model)


def _model_identity(model: llm.GPTModel) -> dict[str, Any]:
    config = model.config
    experts = [name for name in vars(config) if name.startswith("moe_")] if config.num_moe_experts else []
    settings = {name: getattr(config, name) for name in (*_MODEL_SETTINGS, *experts) if hasattr(config, name)}
    named = {"class": type(config).__name__, "activation_func": config.activation_func.__name__}
    return settings | named | {"balance_over_dp": balances_over_dp(config), "vocab_size": real_vocabulary(model)}


def _fingerprint(path: Path) -> str:
    """The size, and a hash of both ends: a corpus is too large to read whole at each start."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(2**20)
        file.seek(max(0, size - 2**20))
        return f"{size}:{hashlib.sha256(start + file.read()).hexdigest()}"


def _data_identity(data: Any) -> dict[str, Any]:
    if hasattr(data, "identity"):
        return {"class": type(data).__name__, **data.identity}
    names = "seq_length", "global_batch_size", "seed", "build_kwargs"
    identity = {"class": type(data).__name__} | {name: getattr(data, name, None) for name in names}
    prefixes = (getattr(data, "build_kwargs", {}).get("blend") or [[]])[0]
    return identity | {"content": [_fingerprint(Path(f"{p}.{kind}")) for p in prefixes for kind in ("bin", "idx")]}


@storable
class RunRecord(pl.Callback, io.IOMixin):
    """Writes down what defines the run, and refuses a folder that holds another. The layout is no part of that."""

    def __init__(self, recipe: str, source: str | None) -> None:
        self.recipe = recipe
        self.source = source

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        loss = loss_callback(trainer).formula
        optim = pl_module.optim
        settings: dict[str, Any] = dataclasses.asdict(loss) if dataclasses.is_dataclass(loss) else {}
        identity = {
            "model": _model_identity(pl_module) | {"source": self.source},
            "loss": {"class": type(loss).__name__, **settings},
            "data": _data_identity(trainer.datamodule),
            "trainer": {name: getattr(optim.config, name) for name in _OPTIMIZER_SETTINGS}
            | {name: getattr(optim.lr_scheduler, name, None) for name in ("warmup_steps", "min_lr")},
        }
        files.check_same_run(out_dir(), identity)
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            pl_module.tokenizer.tokenizer.save_pretrained(out_dir() / "tokenizer")
            files.write_whole(
                out_dir() / files.RECORD,
                json.dumps({"format": files.FORMAT, "recipe": self.recipe, **identity}, indent=2),
            )

    def on_exception(self, *_: object) -> None:
        _console.restore()  # so that the traceback is seen
