"""Lets Megatron's 16-bit optimizers checkpoint a model that also has fp32 parameters, such as our gate.

Both find a parameter's state by its position, and both miscount when some parameters are fp32.
"""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.optimizer import Float16OptimizerWithFloat16Params
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer


def _give_masters(optimizer: Any) -> None:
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


def _renumber(optimizer: Any) -> None:
    """The distributed one numbers the parameters, and only then moves the fp32 ones to the front."""
    for number, (wide, narrow) in enumerate(
        zip(optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True)
    ):
        for index, parameter in enumerate([*wide, *narrow]):
            optimizer.model_param_group_index_map[parameter] = number, index


def prepare_optimizer(optimizer: Any) -> None:
    """Call it once on a Megatron optimizer, before a checkpoint is loaded or saved."""
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if isinstance(part, Float16OptimizerWithFloat16Params) and not part.is_stub_optimizer:
            _give_masters(part)
        elif isinstance(part, DistributedOptimizer) and hasattr(part, "model_fp32_groups"):  # not a stub, nor FSDP
            _renumber(part)
