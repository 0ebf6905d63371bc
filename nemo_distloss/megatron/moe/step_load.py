"""What an MoE layer knows of its experts' load beyond the micro-batch that is running.

A load is ``[experts + 1]``: the choices of each expert, and then the tokens that Megatron's per-token mode divides by.
"""

from dataclasses import dataclass

from torch import Tensor


class RunningLoad:
    """The mean over the step's micro-batches so far, which is what Megatron's ``global_aux_loss`` takes."""

    def __init__(self) -> None:
        self._total: Tensor | int = 0
        self._calls = 0

    def add(self, chosen: Tensor) -> Tensor:
        """Return the mean with this micro-batch in it."""
        self._total = self._total + chosen
        self._calls += 1
        return self._total / self._calls


@dataclass
class StepLoad:
    """The load of a whole step, over all its micro-batches and ranks."""

    load: Tensor | None  # None if each rank has one micro-batch, so that the layer can count for itself
    is_replayed: bool  # it was counted from the batch's routed_experts
    micro_batches: int  # on this rank
    all_micro_batches: Tensor  # on all DP ranks
    calls_to_come: int  # backward passes through the layer
