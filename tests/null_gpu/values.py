"""Gives the null driver's tensors their values. Each operator runs its CUDA host code, and then again on the CPU."""

import os

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.costs import tensors_in
from tests.null_gpu.on_cpu import as_cpu, compute

_WRITE_NOTHING = ("empty", "new_empty", "set_", "resize_", "record_stream", "is_pinned", "_pin_memory", "_unsafe_view")
_SIZED_BY_VALUES = ("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount")


def name_of(operator):
    return operator.overloadpacket.__name__


def _reads_a_size_from_the_device(operator, args, kwargs):
    name = name_of(operator)
    if name == "index" or name.startswith(("index_put", "_index_put")):
        is_a_masked_fill = name != "index" and len(args[1]) == 1 and args[2].numel() == 1
        return not is_a_masked_fill and any(
            index.dtype == torch.bool and index.is_cuda for index in tensors_in(args[1])
        )
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _SIZED_BY_VALUES


class Values(TorchDispatchMode):
    """An operator that touches a tensor of more than ``most_elements`` is only launched."""

    most_elements = 2**24

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "c10d":
            return self._collective(operator, args, kwargs)
        inputs = tensors_in(args, kwargs)
        device = next((tensor.device for tensor in inputs if tensor.is_cuda), None)
        if device is not None and _reads_a_size_from_the_device(operator, args, kwargs):
            torch.cuda.current_stream().synchronize()  # as the host code would, which would then read any size
            result = compute(operator, args, kwargs)
            return (
                args[0] if operator._schema.is_mutable else tree_map_only(torch.Tensor, lambda x: x.to(device), result)
            )
        result = operator(*args, **kwargs)
        if not self._needs_values(operator, inputs + tensors_in(result)):
            return result
        values = compute(operator, args, kwargs)
        for output, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
            is_new = isinstance(output, torch.Tensor) and not any(output is tensor for tensor in inputs)
            if is_new and output.numel() and value is not None:
                as_cpu(output).copy_(value.reshape(output.shape))
        return values if isinstance(result, bool) else result

    def _is_small(self, tensors):
        return all(tensor.numel() <= self.most_elements for tensor in tensors)

    def _needs_values(self, operator, tensors):
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator).startswith(_WRITE_NOTHING):
            return False
        if any(tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
            return False  # the compiler's fake tensors have no memory either
        return any(tensor.is_cuda for tensor in tensors) and self._is_small(tensors)

    def _collective(self, operator, args, kwargs):
        """gloo moves the bytes, and the tensors must be such as NCCL takes."""
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        tensors = tensors_in(args)
        if "barrier" not in name_of(operator) and "GLOO" not in group.group_desc:  # which is in Megatron's names
            for tensor in tensors:
                if not tensor.is_cuda or not tensor.is_contiguous() or tensor.dtype == torch.int16:
                    raise RuntimeError(f"NCCL refuses {tensor.dtype} on {tensor.device} with strides {tensor.stride()}")
        is_only_launched = dist.get_backend(group) == "fake" and not self._is_small(tensors)
        result = operator(*(args if is_only_launched else tree_map(as_cpu, args)), **kwargs)
        return (args[0], *result[1:]) if isinstance(result, tuple) else result


def install():
    """For the rest of this process."""
    os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["NULL_DRIVER"], "triton")
    init_process_group = dist.init_process_group
    describe = torch.Tensor.__repr__

    def on_gloo(backend=None, *args, **kwargs):
        kwargs.pop("device_id", None)
        return init_process_group("fake" if backend == "fake" else "gloo", *args, **kwargs)

    dist.init_process_group = on_gloo
    dist.distributed_c10d._get_object_coll_device = lambda *_: "cuda"  # as under NCCL
    torch.Tensor.__repr__ = lambda tensor, **options: describe(as_cpu(tensor), **options)  # it switches modes off
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN has a CUDA runtime of its own inside
    Values().__enter__()
