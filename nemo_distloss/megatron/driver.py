"""Takes one step's micro-batches through a ``Loss``, under ``ForwardStep`` and under ``DistLoss`` alike.

1. **Draw** them all, and hold them on the host. Only the one that is being counted or run is on the device.
2. **Count** each term over the whole step, and foresee the fused head's rows and weight.
3. **Look ahead**, if the loss asks: run them all without gradients, and add what it makes of that to each.
4. **Run** each through the model, with the head in place of the model's own loss.
5. **Report**: the objective scales each one's sums for the schedule, and later adds up their reports.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.loss import HeadUse, LooksAhead
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.megatron.objective import Objective
from nemo_distloss.vocab.linear_head import Forecast

#: A micro-batch that waits on the host. Each call brings it to the device, as the loss is to see it.
Held: TypeAlias = Callable[[], MicroBatch]
#: Runs the step without gradients, and on the last stage calls its argument with each micro-batch and its output.
RunAhead: TypeAlias = Callable[[Callable[[Batch, Any], None]], object]


class StepDriver:
    """An adapter makes one for each step, and says how its stack draws and runs a micro-batch."""

    def __init__(self, objective: Objective, head: FusedHead, config: TransformerConfig, groups: Groups) -> None:
        self.objective = objective
        self.head = head
        self.config = config
        self.groups = groups
        self.looks_ahead = isinstance(objective.loss, LooksAhead)
        # For each micro-batch that is still to reach the loss:
        self.held: deque[Held] = deque()
        self._forecasts: deque[Forecast] = deque()
        self._additions: deque[Batch] = deque()

    def micro_batch(self, values: Batch) -> MicroBatch:
        return MicroBatch(values, self.groups, self.objective.loss.batch_fields)

    def start(self, drawn: Iterable[Held], run_ahead: RunAhead, *, trains: bool, foresees: bool = True) -> None:
        """Draw, count and look ahead. Only the last pipeline stage has anything in ``drawn``.

        ``foresees`` promises that nothing changes a batch on its way to the objective, or the loss on its way back.
        """
        self.held.extend(drawn)
        if trains and self.held:
            self._count(getattr(self.objective.loss.terms, "head_use", None) if foresees else None)
        loss = self.objective.loss
        if isinstance(loss, LooksAhead):
            seen: list[Tensor] = []
            with torch.no_grad():
                run_ahead(lambda batch, output: seen.append(loss.look_ahead(batch, output)))
            if seen:
                self._additions.extend(loss.add_to_batches(seen, self.groups))

    def _count(self, use: HeadUse | None) -> None:
        """To learn the head's rows, the host waits for the device here, once a step, and not at each use."""
        found = []

        def batches() -> Iterator[MicroBatch]:
            for load in self.held:
                yield (batch := load())
                if use is not None and self.head.skips_rows:
                    found.append(use.weights(batch).count_nonzero())

        self.objective.count(batches(), self.config)
        if use is not None:
            weight = self.objective.weight_in_backward(use.term, self.config) if use.term else None
            rows = torch.stack(found).tolist() if found else [None] * len(self.held)
            self._forecasts.extend(Forecast(count, weight) for count in rows)

    def next_batch(self, loaded: MicroBatch | None = None) -> MicroBatch:
        """The step's next micro-batch, with what was learnt about it beforehand. A stack may load it itself."""
        load = self.held.popleft()
        batch = (load() if loaded is None else loaded).updated(self._additions.popleft() if self._additions else {})
        if self._forecasts:
            batch.forecast = self._forecasts.popleft()
        return batch
