"""A whole NeMo training step, with ``DistLoss`` and with NeMo's own loss taking turns in one run."""

import statistics
import time
from contextlib import ExitStack
from typing import Any

from nemo_distloss.recipes.factories import build  # isort: skip  (first: it prepares Megatron's import)

import fiddle
import nemo_run as run
import torch

from nemo_distloss.cli.bench.measure import peak_memory, reuse_freed_memory
from nemo_distloss.nemo import DistLoss
from nemo_distloss.runs.config import load

_NAMES = ("NeMo with DistLoss", "stock NeMo")
_VOCABULARY = 50257
_UNTIMED_STEPS = 6


class _TakingTurns(DistLoss):
    """Even steps are ours. Two warm up, two measure memory, two grow the heap, and the rest are timed."""

    def on_train_start(self, *_: Any) -> None:
        self.times: list[float] = []
        self.peaks: list[list[float]] = []
        self._block = ExitStack()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == 4:
            reuse_freed_memory()
        if trainer.global_step in (2, 3):
            self.peaks.append(self._block.enter_context(peak_memory(trainer.strategy.root_device)))
        self._start = time.perf_counter()

    def on_megatron_microbatches_start(self, step: Any) -> None:
        if step.trainer.global_step % 2:
            step.pipeline[0]._training_loss_reduction = None  # the model then makes its own
        else:
            super().on_megatron_microbatches_start(step)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if trainer.global_step % 2:
            super().on_train_batch_end(trainer, pl_module)
        torch.cuda.synchronize()
        self.times.append((time.perf_counter() - self._start) * 1e3)
        self._block.close()


def nemo_step(shrink: int, rounds: int) -> dict[str, Any]:
    length, width = max(8, 512 // shrink), max(32, 512 // shrink)
    sizes = f"model.hidden_size={width} model.ffn_hidden_size={3 * width} data.seq_length={length}"
    recipe = build(
        load([*sizes.split(), "data.global_batch_size=4", f"trainer.max_steps={_UNTIMED_STEPS + 2 * rounds}"])
    )
    recipe.data.tokenizer.size, recipe.data.validation_fraction = _VOCABULARY, 0
    recipe.model.config.cross_entropy_loss_fusion = torch.cuda.is_available()  # the faster variant on each
    recipe.trainer.callbacks, recipe.trainer.enable_checkpointing = [run.Config(_TakingTurns)], False
    model, data, trainer, optim = fiddle.build([recipe.model, recipe.data, recipe.trainer, recipe.optim])
    model.tokenizer, turns = data.tokenizer, trainer.callbacks[0]
    optim.connect(model)
    trainer.fit(model, data)
    rows = [
        {
            "name": name,
            "ms": statistics.median(turns.times[_UNTIMED_STEPS + turn :: 2]),
            "mib": turns.peaks[turn][0],
            "floor": False,
        }
        for turn, name in enumerate(_NAMES)
    ]
    title = f"a NeMo training step, 4 layers of width {width}, {4 * length} tokens, vocabulary {_VOCABULARY}, fp32"
    return {"title": title, "rows": rows, "gradients": 0}
