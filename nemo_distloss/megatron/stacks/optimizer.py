"""Lets Megatron's optimizers checkpoint an fp32 parameter of a 16-bit model, and resume with torch's own Adam."""

import gc
from itertools import chain

import torch
from megatron.core import tensor_parallel
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import HAVE_APEX_OR_TE, DistributedOptimizer
from torch import Tensor

from nemo_distloss.megatron.stacks.model import RELEASE


def _give_masters(optimizer: Float16OptimizerWithFloat16Params) -> None:
    """The plain optimizer counts only the parameters that have a master copy, so make that all of them."""
    for number, group in enumerate(optimizer.optimizer.param_groups):
        plain = optimizer.fp32_from_fp32_groups[number]
        for index, parameter in enumerate(group["params"]):
            if any(parameter is other for other in plain):
                group["params"][index] = parameter.main_param = master = parameter.detach().clone()
                tensor_parallel.copy_tensor_model_parallel_attributes(master, parameter)
                if parameter in optimizer.optimizer.state:
                    optimizer.optimizer.state[master] = optimizer.optimizer.state.pop(parameter)
                optimizer.float16_groups[number].insert(index, parameter)
                optimizer.fp32_from_float16_groups[number].insert(index, master)
                optimizer._dummy_overflow_buf = None  # the fused copy that this selects takes one dtype
        plain.clear()


def _renumber(optimizer: DistributedOptimizer) -> None:
    """The distributed one numbers the parameters, and only then moves the fp32 ones to the front."""
    for number, (wide, narrow) in enumerate(
        zip(optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True)
    ):
        for index, parameter in enumerate([*wide, *narrow]):
            optimizer.model_param_group_index_map[parameter] = number, index


def _separate_step_counts(adam: torch.optim.Optimizer) -> None:
    """Megatron loads one tensor for all of them, to which Adam would then add 1 for each parameter."""
    for state in adam.state.values():
        state["step"] = state["step"].clone()


def _let_torch_adam_load(optimizer: DistributedOptimizer) -> None:
    """Without Transformer Engine or Apex, the distributed optimizer wraps torch's Adam, and cannot load into it.

    It reads the step count from a state that does not exist yet, and then looks for that count among the shards.
    """
    adam = optimizer.optimizer
    for parameter in chain.from_iterable(group["params"] for group in adam.param_groups):
        if not adam.state[parameter]:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.zeros((), device="cpu"), **moments}
    adam.register_load_state_dict_post_hook(_separate_step_counts)
    get_states = optimizer._get_main_param_and_optimizer_states
    set_states = optimizer._set_main_param_and_optimizer_states

    @torch.no_grad()  # the shard of an fp32 parameter is a view of it
    def set_states_but_the_step(parameter: Tensor, loaded: dict[str, Tensor]) -> None:
        set_states(parameter, {**loaded, "step": get_states(parameter)["step"]})

    optimizer._set_main_param_and_optimizer_states = set_states_but_the_step


def _fp32_parameters(optimizer: object) -> list[Tensor]:
    if isinstance(optimizer, Float16OptimizerWithFloat16Params):
        return list(chain.from_iterable(getattr(optimizer, "fp32_from_fp32_groups", ())))
    buffers = getattr(optimizer, "buffers", None) if isinstance(optimizer, DistributedOptimizer) else None
    return [each for buffer in buffers or () for each in buffer.params if each.element_size() == 4]


def prepare_optimizer(optimizer: MegatronOptimizer) -> None:
    """Call it once on a Megatron optimizer, before a checkpoint is loaded or saved.

    Before Megatron-Core 0.21, both 16-bit optimizers find a parameter's state by its position, and miscount if some
    are fp32, as our gate is. And the distributed optimizer cannot resume without Transformer Engine or Apex.
    """
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        for parameter in _fp32_parameters(part):
            vars(parameter)["has_prepared_optimizer"] = True
        if isinstance(part, Float16OptimizerWithFloat16Params) and not part.is_stub_optimizer:
            _give_masters(part)
        elif isinstance(part, DistributedOptimizer) and hasattr(part, "model_fp32_groups"):  # not a stub, nor FSDP
            _renumber(part)
            if not HAVE_APEX_OR_TE and isinstance(part.optimizer, torch.optim.Adam | torch.optim.AdamW):
                _let_torch_adam_load(part)


def prepare_optimizer_of(gate: Tensor) -> None:
    """For Megatron-LM and Bridge, which load a checkpoint before any code of the user's can see their optimizer.

    Nothing leads from a parameter to its optimizer, so the garbage collector is asked for the instances of its class.
    """
    if RELEASE >= (0, 21) or not hasattr(gate, "main_grad") or hasattr(gate, "has_prepared_optimizer"):
        return
    kinds = Float16OptimizerWithFloat16Params, DistributedOptimizer
    for optimizer in gc.get_referrers(*kinds, *(subclass for kind in kinds for subclass in kind.__subclasses__())):
        if any(parameter is gate for parameter in _fp32_parameters(optimizer)):
            prepare_optimizer(optimizer)
