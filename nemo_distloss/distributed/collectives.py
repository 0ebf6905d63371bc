"""Collectives that return new tensors, and their differentiable forms.

A group of ``None`` makes each of them the identity. The differentiable ones differ in what they
assume about their result, and that decides the backward pass:

================  ========================  ========================  ===============
function          forward                   the result is used        backward
================  ========================  ========================  ===============
``sum_over``      all-reduce                alike on every rank       identity
``gather``        all-gather                differently on each rank  reduce-scatter
``gather_whole``  all-gather                alike on every rank       this rank's part
``scatter_sum``   reduce-scatter            differently on each rank  all-gather
``exchange``      all-to-all, uneven sizes  differently on each rank  all-to-all
================  ========================  ========================  ===============
"""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._autograd import first_order
from nemo_distloss.distributed.groups import rank_in, size_of

_Value = TypeVar("_Value")

# torch 2.13 renamed these two and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_reduce(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None:
        return tensor
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def all_gather(tensor: Tensor, group: ProcessGroup | None, dim: int = 0) -> Tensor:
    """Concatenate every rank's equally shaped tensor along ``dim``."""
    if group is None:
        return tensor
    part = tensor.movedim(dim, 0).contiguous()
    whole = part.new_empty(size_of(group) * part.shape[0], *part.shape[1:])
    _all_gather(whole, part, group=group)
    return whole.movedim(0, dim)


def reduce_scatter(tensor: Tensor, group: ProcessGroup | None, dim: int = 0) -> Tensor:
    if group is None:
        return tensor
    whole = tensor.movedim(dim, 0).contiguous()
    part = whole.new_empty(whole.shape[0] // size_of(group), *whole.shape[1:])
    _reduce_scatter(part, whole, group=group)
    return part.movedim(0, dim)


def start_sum(tensor: Tensor, group: ProcessGroup | None, scatter: bool) -> Callable[[], Tensor]:
    """Start an all-reduce in place, or a reduce-scatter of the rows. The result waits for it, and returns the sum."""
    if group is None:
        return lambda: tensor
    if scatter:
        total = tensor.new_empty(len(tensor) // size_of(group), *tensor.shape[1:])
        work = _reduce_scatter(total, tensor, group=group, async_op=True)
    else:
        total = tensor
        work = dist.all_reduce(total, group=group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return total

    return wait


def _all_to_all(tensor: Tensor, send: list[int], receive: list[int], group: ProcessGroup) -> Tensor:
    received = tensor.new_empty(sum(receive), *tensor.shape[1:])
    dist.all_to_all_single(received, tensor.contiguous(), receive, send, group=group)
    return received


def _identity(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


class _LinearMap(torch.autograd.Function):
    """Applies one function forward and another to the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, maps: tuple[Callable[[Tensor], Tensor], ...]) -> Tensor:
        forward, ctx.adjoint = maps
        return forward(tensor)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.adjoint(grad), None


def scale_grad(tensor: Tensor, factor: float) -> Tensor:
    """The same values, with their gradient multiplied by ``factor``."""
    if factor == 1:
        return tensor
    return _LinearMap.apply(tensor, (torch.clone, lambda grad: grad * factor))


def sum_over(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None:
        return tensor
    return _LinearMap.apply(tensor, (partial(all_reduce, group=group), _identity))


def gather(tensor: Tensor, group: ProcessGroup | None, dim: int = 0) -> Tensor:
    if group is None:
        return tensor
    maps = partial(all_gather, group=group, dim=dim), partial(reduce_scatter, group=group, dim=dim)
    return _LinearMap.apply(tensor, maps)


def gather_whole(tensor: Tensor, group: ProcessGroup | None, dim: int = 0) -> Tensor:
    if group is None:
        return tensor
    length = tensor.shape[dim]
    own_part = partial(torch.narrow, dim=dim, start=rank_in(group) * length, length=length)

    def whole(part: Tensor) -> Tensor:  # not a view, which could not be changed in place afterwards
        return all_gather(part, group, dim).clone(memory_format=torch.contiguous_format)

    return _LinearMap.apply(tensor, (whole, own_part))


def scatter_sum(tensor: Tensor, group: ProcessGroup | None, dim: int = 0) -> Tensor:
    if group is None:
        return tensor
    maps = partial(reduce_scatter, group=group, dim=dim), partial(all_gather, group=group, dim=dim)
    return _LinearMap.apply(tensor, maps)


def exchange(tensor: Tensor, send: list[int], receive: list[int], group: ProcessGroup | None) -> Tensor:
    """Send the next ``send[r]`` rows to rank ``r``, and take ``receive[r]`` rows from it."""
    if group is None:
        return tensor
    there = partial(_all_to_all, send=send, receive=receive, group=group)
    back = partial(_all_to_all, send=receive, receive=send, group=group)
    return _LinearMap.apply(tensor, (there, back))


def joining_backward(tensor: Tensor, anyone_needs_grad: bool) -> Tensor:
    """A rank that needs no gradient must still take part in the others' collectives."""
    return tensor.detach().requires_grad_() if anyone_needs_grad and not tensor.requires_grad else tensor


def from_last_rank(value: _Value, group: ProcessGroup | None) -> _Value:
    """What the group's last rank passes, on every rank. Any picklable value will do."""
    box = [value]
    if group is not None:
        dist.broadcast_object_list(box, dist.get_process_group_ranks(group)[-1], group=group)
    return box[0]


def gather_objects(value: _Value, group: ProcessGroup | None) -> list[_Value]:
    """What each rank passes, on every rank."""
    values = [value] * size_of(group)
    if group is not None:
        dist.all_gather_object(values, value, group=group)
    return values


def exchange_objects(values: Sequence[_Value], group: ProcessGroup | None, device: torch.device | int) -> list[_Value]:
    """Send ``values[r]`` to rank ``r``, by way of the device, and return what each rank has sent here."""
    if group is None:
        return list(values)
    own = rank_in(group)
    messages = [pickle.dumps(None if rank == own else value) for rank, value in enumerate(values)]
    send = [len(message) for message in messages]
    one_each = [1] * len(send)
    receive = _all_to_all(torch.tensor(send, device=device), one_each, one_each, group).tolist()
    data = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(device)
    parts = _all_to_all(data, send, receive, group).cpu().split(receive)
    return [values[own] if rank == own else pickle.loads(part.numpy().data) for rank, part in enumerate(parts)]


def pad_to(tensor: Tensor, length: int, dim: int = 0) -> Tensor:
    """Append zeros along ``dim``: gloo and NCCL gather equal shapes only."""
    missing, later_dims = length - tensor.shape[dim], tensor.dim() - 1 - dim % tensor.dim()
    return torch.nn.functional.pad(tensor, (0, 0) * later_dims + (0, missing)) if missing else tensor
