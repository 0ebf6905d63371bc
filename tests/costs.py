"""Counts what a computation costs. On meta tensors that is exact at any size, and a wait for the device raises."""

import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20
PRODUCTS = {"mm", "addmm", "addmm_", "_grouped_mm", "wide_matmul_"}
NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "detach", "_unsafe_view", "lift_fresh", "device"}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def size_in_memory(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class Costs(TorchDispatchMode):
    """`peak` is the MiB allocated inside the block, and `moved` the MiB read and written outside the products."""

    def __init__(self):
        super().__init__()
        self.operators, self.multiplications, self.moved, self.peak = [], 0, 0, 0
        self._allocated = {}
        # Meta tensors take the paths of CUDA's.
        self._as_cuda = mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: x.is_meta), create=True)

    def __enter__(self):
        self._as_cuda.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._as_cuda.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs, outputs, name = tensors_in(args, kwargs), tensors_in(result), operator.overloadpacket.__name__
        given = {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage._cdata not in given and storage._cdata not in self._allocated:
                self._allocated[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self._allocated.pop, storage._cdata)
        self.peak = max(self.peak, sum(self._allocated.values()) / MIB)
        if operator.is_view or name in NO_LAUNCH:
            return result
        self.operators.append(name)
        if name == "_grouped_mm":
            self.multiplications += args[0].numel() * args[1].shape[-1]
        elif name in PRODUCTS:
            left, right = args[:2] if name == "mm" else args[1:3]
            self.multiplications += left.numel() * right.shape[1]
        else:
            read = [] if name.startswith("new_") else outputs if name == "index_select" else inputs
            outputs += inputs[2:3] if name == "activate_backward_" else []
            self.moved += sum(map(size_in_memory, read + (outputs or inputs[:1]))) / MIB
        return result
