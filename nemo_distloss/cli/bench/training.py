"""Whole NeMo training steps, with two contenders taking turns in one run."""

import statistics
import time
from contextlib import ExitStack
from typing import Any

from nemo_distloss.recipes.factories import build  # isort: skip  (first: it prepares Megatron's import)

import fiddle
import nemo_run as run
import torch

from nemo_distloss.cli.bench.measure import peak_memory, reuse_freed_memory
from nemo_distloss.losses import RankingLoss
from nemo_distloss.nemo import DistLoss
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import load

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

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._reductions["training"].totals:
            super().on_train_batch_end(trainer, pl_module)
        torch.cuda.synchronize()
        self.times.append((time.perf_counter() - self._start) * 1e3)
        self._block.close()


class _BesideNemo(_TakingTurns):
    def on_megatron_microbatches_start(self, step: Any) -> None:
        if step.trainer.global_step % 2:
            step.pipeline[0]._training_loss_reduction = None  # the model then makes its own
            self._reductions["training"].totals = {}
        else:
            super().on_megatron_microbatches_start(step)


class _BothPools(_TakingTurns):
    def on_megatron_microbatches_start(self, step: Any) -> None:
        pool = "micro_batch" if step.trainer.global_step % 2 else "step"
        self._reductions["training"].objective.loss = RankingLoss(pool=pool)
        super().on_megatron_microbatches_start(step)


def _recipe(overrides: str, rounds: int) -> run.Partial:
    steps = f"trainer.max_steps={_UNTIMED_STEPS + 2 * rounds}"
    return build(load(recipes(), [*overrides.split(), steps, "data.validation_fraction=0"]))


def _race(recipe: run.Partial, turns: type[_TakingTurns], names: tuple[str, str], title: str) -> dict[str, Any]:
    recipe.trainer.callbacks = [run.Config(turns)]
    recipe.trainer.enable_checkpointing = False
    model, data, trainer, optim = fiddle.build([recipe.model, recipe.data, recipe.trainer, recipe.optim])
    model.tokenizer = data.tokenizer
    taken = trainer.callbacks[0]
    optim.connect(model)
    trainer.fit(model, data)
    rows = [
        {
            "name": name,
            "ms": statistics.median(taken.times[_UNTIMED_STEPS + turn :: 2]),
            "mib": taken.peaks[turn][0],
            "floor": False,
        }
        for turn, name in enumerate(names)
    ]
    return {"title": title, "rows": rows, "gradients": 0}


def nemo_step(shrink: int, rounds: int) -> dict[str, Any]:
    length = max(8, 512 // shrink)
    width = max(32, 512 // shrink)
    sizes = f"model.hidden_size={width} model.ffn_hidden_size={3 * width} data.seq_length={length}"
    recipe = _recipe(f"{sizes} data.global_batch_size=4", rounds)
    recipe.data.tokenizer.size = _VOCABULARY
    recipe.model.config.cross_entropy_loss_fusion = torch.cuda.is_available()  # the faster variant on each
    title = f"a NeMo training step, 4 layers of width {width}, {4 * length} tokens, vocabulary {_VOCABULARY}, fp32"
    return _race(recipe, _BesideNemo, ("NeMo with DistLoss", "stock NeMo"), title)


def _pools(examples: int, shrink: int, rounds: int) -> dict[str, Any]:
    width = max(32, 384 // shrink)
    size = max(1, 8 // shrink)
    examples = examples * size // 8
    sizes = f"model.num_layers=6 model.hidden_size={width} model.ffn_hidden_size={4 * width}"
    batch = f"data.micro_batch_size={size} data.global_batch_size={examples}"
    title = f"an embedding step, 6 layers of width {width}, {examples} triplets in micro-batches of {size}, fp32"
    recipe = _recipe(f"recipe=embedding {sizes} {batch}", rounds)
    return _race(recipe, _BothPools, ("pool=step", "pool=micro_batch"), title)


def step_pool(shrink: int, rounds: int) -> dict[str, Any]:
    return _pools(32, shrink, rounds)


def step_pool_large(shrink: int, rounds: int) -> dict[str, Any]:
    return _pools(320, shrink, rounds)
