"""A forward step for Megatron's schedules that trains exactly on a ``Loss``."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from megatron.core.num_microbatches_calculator import get_num_microbatches

from nemo_distloss.losses.loss import Batch, Loss
from nemo_distloss.losses.masked_token import MaskedTokenLoss
from nemo_distloss.megatron.batch import gpt_forward, this_ranks_part, with_boundary_count
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.megatron.instances import language_model
from nemo_distloss.megatron.objective import Objective
from nemo_distloss.vocab.plan import Schedule


def _next_batch(data_iterator: Iterator[Batch]) -> Batch:
    whole = next(data_iterator)
    return with_boundary_count(this_ranks_part(whole), whole)


def _gpt_forward(model: Any, batch: Batch) -> Any:
    mask = batch.get("loss_mask") if getattr(language_model(model), "mtp_process", False) else None
    return gpt_forward(model, batch) if mask is None else gpt_forward(model, batch, loss_mask=mask.float())


class ForwardStep:
    """Give an instance to Megatron's schedule, or to Megatron-LM's ``pretrain``, as the forward step.

    On a step's first micro-batch, the last pipeline stage draws all of them and counts. The schedule
    returns one report for each, which ``objective.reduce`` and ``objective.metrics`` turn into numbers.

    Args:
        loss: ``None`` means ``MaskedTokenLoss()``.
        vocab_size: The real vocabulary, if the model's is padded.
        fused_head: As ``FusedHead`` takes it. So are ``schedule``, ``chunk_size`` and ``skip_ignored``.
        num_microbatches: In each step. ``None`` asks Megatron's micro-batch calculator. If the schedule
            runs another number, its next step raises.
        get_batch: Takes the data iterator, and returns the next micro-batch as a dict, on the device and
            sliced for CP. The default does that for an iterator of whole dicts, which every rank needs.
        forward: Takes the model and a batch, and calls the one on the other. The default suits ``GPTModel``.
    """

    def __init__(
        self,
        loss: Loss | None = None,
        *,
        vocab_size: int | None = None,
        fused_head: bool | Literal["auto"] = "auto",
        schedule: Schedule = "auto",
        chunk_size: int | None = None,
        skip_ignored: bool = True,
        num_microbatches: int | None = None,
        get_batch: Callable[[Any], Batch] = _next_batch,
        forward: Callable[[Any, Batch], Any] = _gpt_forward,
    ) -> None:
        self.objective = Objective(MaskedTokenLoss() if loss is None else loss)
        self._head = FusedHead(
            vocab_size, fused_head, schedule=schedule, chunk_size=chunk_size, skip_ignored=skip_ignored
        )
        self._num_microbatches, self._get_batch, self._forward = num_microbatches, get_batch, forward
        self._drawn: deque[Batch] = deque()
        self._counted = self._run = 0  # micro-batches of the current step

    def _start_step(self, model: Any) -> None:
        counted, run, self._counted, self._run = self._counted, self._run, 0, 0
        self._drawn.clear()
        if run != counted:
            raise RuntimeError(
                f"the last step's gradient was wrong: the schedule ran {run} micro-batches, and num_microbatches "
                f"was {counted}"
            )
        type(model).set_is_first_microbatch(model)

    def __call__(self, data_iterator: Any, model: Any) -> tuple[Any, Callable[[Any], Any]]:
        core = language_model(model)
        if core is None:
            raise TypeError(f"the model must be, or wrap, a Megatron language model, got {type(model).__name__}")
        if not (core.post_process and core.training):
            batch = self._get_batch(data_iterator)
        else:
            if not self._drawn:
                if hasattr(type(model), "set_is_first_microbatch"):  # which the schedule calls as a step starts
                    vars(model)["set_is_first_microbatch"] = partial(self._start_step, model)
                self._counted = self._num_microbatches or get_num_microbatches()
                self._drawn.extend([self._get_batch(data_iterator) for _ in range(self._counted)])
                self.objective._count_ahead(self._drawn, core.config, self._head._skips_rows)
            batch = self._drawn.popleft()
            self._run += 1
        with self._head.on(model):
            output = self._forward(model, batch)
        return output, partial(self.objective.loss_func, batch, config=core.config)
