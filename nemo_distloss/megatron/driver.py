"""Takes one step's micro-batches through a ``Loss``, under ``ForwardStep`` and under ``DistLoss`` alike.

1. **Draw** them all, and hold them on the host. Only the one that is being counted or run is on the device.
2. **Count** each term over the whole step, and foresee the fused head's rows and weight.
3. **Look ahead**, if the loss asks: run them all without gradients, and add what it makes of that to each.
4. **Run** each through the model, with the head in place of the model's own loss.
5. **Report**: the objective scales each one's sums for the schedule, and later adds up their reports.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor, nn

from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.loss import HeadUse, LooksAhead, looks_ahead
from nemo_distloss.megatron.head import Arguments, FusedHead
from nemo_distloss.megatron.multi_token import depths_of, obstacle_to_terms, with_depths
from nemo_distloss.megatron.objective import Objective
from nemo_distloss.megatron.settings import check_step_settings
from nemo_distloss.megatron.wrappers import language_model
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.linear_head import Forecast

#: A micro-batch that waits on the host. Each call brings it to the device, as the loss is to see it.
Held: TypeAlias = Callable[[], MicroBatch]
#: Runs the step without gradients, and on the last stage calls its argument with each micro-batch and its output.
RunAhead: TypeAlias = Callable[[Callable[[Batch, Any], None]], object]


@contextmanager
def _drawing_again_afterwards() -> Iterator[None]:
    """Every schedule runs a stage's forward passes in one order, so the second pass gets the first one's dropout."""
    tracker = get_cuda_rng_tracker()
    states = dict(tracker.get_states())
    # Those that CUDA graphs can use are generators, which change in place.
    generators = {state: state.get_state() for state in states.values() if isinstance(state, torch.Generator)}
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        yield
    if states:
        tracker.set_states(states)
    for generator, state in generators.items():
        generator.set_state(state)


class StepDriver:
    """An adapter makes one for each step, and says how its stack draws and runs a micro-batch."""

    def __init__(self, objective: Objective, head: FusedHead, model: nn.Module, config: Any, groups: Groups) -> None:
        """Of virtual stages, ``model`` is the one that may reach the loss."""
        check_step_settings(config)
        self.objective = objective
        self.head = head
        self.config = config
        self.groups = groups
        self.core = language_model(model)
        self._depth_uses: list[HeadUse] = []
        if self.core is not None and self.core.post_process:
            objective._with_depths = None
        if depths_of(self.core):
            self._take_over_depths(model)
        self.looks_ahead = looks_ahead(objective.loss)
        # For each micro-batch that is still to reach the loss:
        self.held: deque[Held] = deque()
        self._forecasts: deque[tuple[Forecast, ...]] = deque()
        self._additions: deque[Batch] = deque()

    def _take_over_depths(self, model: nn.Module) -> None:
        """Make each depth of multi-token prediction a term of the loss."""
        if obstacle := obstacle_to_terms(self.objective.loss, self.core):
            self.head._warn(model, f"Multi-token prediction keeps Megatron's own loss, on the logits: {obstacle}.")
            return
        self.objective._with_depths = loss = with_depths(self.objective.loss, self.core)
        self._depth_uses = loss.head_uses()

    def head_on(
        self, model: nn.Module, depth_heads: list[Head], hooked: bool = True
    ) -> AbstractContextManager[Arguments]:
        """The list is filled when the model runs, and must reach the loss as its batch's ``depth_heads``."""
        return self.head._on(model, depth_heads if self._depth_uses else None, hooked)

    def micro_batch(self, values: Batch) -> MicroBatch:
        return MicroBatch(values, self.groups, self.objective.loss.batch_fields)

    def start(self, drawn: Iterable[Held], run_ahead: RunAhead, *, trains: bool, foresees: bool = True) -> None:
        """Draw, count and look ahead. Only the last pipeline stage has anything in ``drawn``.

        ``foresees`` promises that nothing changes a batch on its way to the objective, or the loss on its way back.
        """
        self.held.extend(drawn)
        if trains and self.held:
            use = getattr(self.objective.loss.terms, "head_use", None)
            self._count([use, *self._depth_uses] if foresees else [])
        loss = self.objective.loss
        if self.looks_ahead and isinstance(loss, LooksAhead):
            seen: list[Any] = []
            with torch.no_grad(), _drawing_again_afterwards():
                run_ahead(lambda batch, output: seen.append(loss.look_ahead(batch, output)))
            torch.clear_autocast_cache()  # older torch would reuse casts of the weights that lead to no gradient
            if seen:
                self._additions.extend(loss.add_to_batches(seen, self.groups))

    def _count(self, uses: Sequence[HeadUse | None]) -> None:
        """To learn the heads' rows, the host waits for the device here, once a step, and not at each use."""
        found: list[Tensor] = []

        def batches() -> Iterator[MicroBatch]:
            for load in self.held:
                yield (batch := load())
                if self.head.skips_rows:
                    found.extend(use.weights(batch).count_nonzero() for use in uses if use)

        self.objective.count(batches(), self.config)
        rows = iter(torch.stack(found).tolist() if found else ())
        weights = [
            self.objective.weight_in_backward(use.term, self.config) if use and use.term else None for use in uses
        ]
        for _ in self.held:
            pairs = zip(uses, weights, strict=True)
            self._forecasts.append(tuple(Forecast(next(rows, None) if use else None, weight) for use, weight in pairs))

    def next_batch(self, loaded: MicroBatch | None = None) -> MicroBatch:
        """The step's next micro-batch, with what was learnt about it beforehand. A stack may load it itself."""
        load = self.held.popleft()
        batch = (load() if loaded is None else loaded).updated(self._additions.popleft() if self._additions else {})
        if self._forecasts:
            batch.forecasts = self._forecasts.popleft()
        return batch
