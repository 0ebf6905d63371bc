"""Runs a step's micro-batches without gradients before it trains on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch.distributed import ProcessGroup


@contextmanager
def _restoring_rng_states() -> Iterator[None]:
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


@contextmanager
def running_ahead() -> Iterator[None]:
    """The forward passes in this block leave no trace in those that follow."""
    with torch.no_grad(), _restoring_rng_states():
        yield
    torch.clear_autocast_cache()  # older torch would reuse casts of the weights that lead to no gradient


def run_inside_schedule(
    core: LanguageModule, pp_group: ProcessGroup | None, forwards: Sequence[Callable[[], object]]
) -> None:
    """Run this stage on each micro-batch, from the first forward step of a schedule that has no virtual stages.

    The next stage is waiting for that forward step's output. It gets the first of these outputs instead, so it enters
    its own forward step, and comes here too. It receives the others, and last the one that the schedule sends.
    """
    if pp_group is None:
        for forward in forwards:
            forward()
        return
    pipe = P2PCommunicator(pp_group, core.config)
    first_input = None if core.pre_process else core.decoder.input_tensor
    for index, forward in enumerate(forwards):
        if index and first_input is not None:
            core.set_input_tensor(pipe.recv_forward([first_input.shape], False))
        pipe.send_forward(forward(), core.post_process)
    if first_input is not None:
        first_input.copy_(*pipe.recv_forward([first_input.shape], False))
        core.set_input_tensor(first_input)
