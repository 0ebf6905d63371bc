"""Makes Megatron's schedule finish a model's gradients, whatever its wrapper and its config."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor, nn

from nemo_distloss.distributed.groups import size_of
from nemo_distloss.megatron.stacks.instances import overridden
from nemo_distloss.megatron.stacks.model import data_parallel_wrapper, groups_of, is_under_fsdp, language_model

_PIECE = 2**26  # elements that go back to the device at a time


class _WithoutDdp(nn.Module):
    """What ``finalize_model_grads`` asks of Megatron's DDP, done on the ``grad`` of each parameter."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.config = language_model(module).config
        self.ddp_config = DistributedDataParallelConfig()

    def finish_grad_sync(self, **_: object) -> None:
        groups = groups_of(self.module, "expert_dp") if self.config.num_moe_experts else groups_of(self.module)
        for parameter in filter(lambda each: each.requires_grad, self.parameters()):
            if parameter.grad is None:  # another rank may have one
                parameter.grad = torch.zeros_like(parameter)
            if (group := groups.dp_cp if getattr(parameter, "allreduce", True) else groups.expert_dp) is not None:
                dist.all_reduce(parameter.grad, group=group)
        if not self.config.calculate_per_token_loss and groups.dp_cp is not None:
            self.scale_gradients(1 / size_of(groups.dp_cp))

    def scale_gradients(self, factor: Tensor | float) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


def _check_unwrapped(model: nn.Module) -> None:
    if is_under_fsdp(model):
        raise ValueError(
            "forward_backward takes Megatron's DDP or FSDP, or no wrapper. With torch's FSDP, use ForwardStep."
        )
    if any(hasattr(parameter, "grad_added_to_main_grad") for parameter in model.parameters()):
        raise ValueError(
            "the model is inside Megatron's DDP, so give forward_backward that wrapper, and not its module"
        )


@contextmanager
def _with_grads_set_aside(model: nn.Module) -> Iterator[None]:
    earlier = {parameter: parameter.grad for parameter in model.parameters() if parameter.grad is not None}
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        for parameter, grad in earlier.items():
            parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)


@contextmanager
def _with_buffers_set_aside(ddp: Any) -> Iterator[None]:
    """Usually they are zero, and finding that out is one host sync. Otherwise their copy waits on the host."""
    buffers = [buffer.grad_data for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers)]
    earlier = []
    if buffers and not getattr(ddp.ddp_config, "reuse_grad_buf_for_mxfp8_param_ag", False):  # they hold weights then
        if torch.stack([end.float() for each in buffers for end in each.aminmax()]).any():
            earlier = [(buffer, buffer.to("cpu", copy=True)) for buffer in buffers]
        ddp.zero_grad_buffer()  # also if they are zero, because it tells DDP that they are to be reduced again
    try:
        yield
    finally:
        for buffer, copy in earlier:
            for part, its_copy in zip(buffer.split(_PIECE), copy.split(_PIECE), strict=True):
                part.add_(its_copy.to(part.device))


@contextmanager
def finishing_gradients(chunks: Sequence[nn.Module]) -> Iterator[None]:
    """A schedule that runs in this block adds one step's finished gradient to what the model had.

    Finishing sums some gradients over ranks and divides others, so those of earlier steps are kept out of it.
    """
    config = language_model(chunks[0]).config
    wrappers = [data_parallel_wrapper(chunk) for chunk in chunks]
    finalize: Callable[..., None] = config.finalize_model_grads_func or finalize_model_grads

    def finalize_any(models: Sequence[nn.Module], *args: Any, **options: Any) -> None:
        finalize([data_parallel_wrapper(model) or _WithoutDdp(model) for model in models], *args, **options)

    settings: dict[str, Any] = {"finalize_model_grads_func": finalize_any}
    if config.no_sync_func is None and all(wrapper is not None for wrapper in wrappers):
        settings["no_sync_func"] = wrappers[0].no_sync if len(chunks) == 1 else [each.no_sync for each in wrappers]
    with ExitStack() as stack:
        stack.enter_context(overridden(config, **settings))
        for chunk, wrapper in zip(chunks, wrappers, strict=True):
            if wrapper is None:
                _check_unwrapped(chunk)
                stack.enter_context(_with_grads_set_aside(chunk))
            elif not is_under_fsdp(chunk):
                stack.enter_context(_with_buffers_set_aside(wrapper))
        yield
