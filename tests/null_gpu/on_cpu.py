"""Computes on the CPU what a CUDA operator would have. Most operators have a CPU kernel, and the others are here."""

import os
from unittest import mock

import torch
from torch.utils._pytree import tree_map, tree_map_only

aten = torch.ops.aten


def as_cpu(value):
    """The CPU's counterpart of an operator's argument. For a tensor, that is a view of the same memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(storage, value.storage_offset(), value.size(), value.stride())


def widened(values):
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() and x.itemsize < 4 else x, values)


def attention(query, key, value, bias, is_causal, scale, grad=None):
    """The output, or with ``grad`` the three gradients. There is no dropout."""
    query, key, value, bias, grad = widened((query, key, value, bias, grad))
    groups = key.shape[1]
    key, value = (x.repeat_interleave(query.shape[1] // groups, dim=1) for x in (key, value))
    scale = scale or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    weights = scores.softmax(-1).nan_to_num()
    if grad is None:
        return [weights @ value]
    weights_grad = grad @ value.mT
    scores_grad = scale * weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True))
    repeated = scores_grad.mT @ query, weights.mT @ grad
    return [scores_grad @ key, *(x.unflatten(1, (groups, -1)).sum(2) for x in repeated)]


def fused_attention(operator, args, kwargs):
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    grad = given.get("grad_out", given.get("grad_out_"))
    return attention(*map(given.get, ("query", "key", "value", "attn_bias", "is_causal", "scale")), grad)


def rms_norm_backward(grad, inputs, shape, inverse_rms, weight, wanted):
    normed = inputs * inverse_rms
    normed_grad = grad * weight
    inputs_grad = inverse_rms * (normed_grad - normed * (normed_grad * normed).mean(-1, keepdim=True))
    return inputs_grad, (grad * normed).flatten(0, -2).sum(0)


#: These get their arguments in at least fp32.
FORMULAS = {
    aten.addmm.dtype_out: lambda total, left, right, dtype, **options: torch.addmm(total, left, right, **options),
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.native_layer_norm_backward.default: aten.native_layer_norm_backward.default,
    aten._embedding_bag_forward_only.default: lambda *args: aten._embedding_bag_forward_only(*args)[:1],
    aten.log_sigmoid_backward.default: lambda grad, inputs, buffer: grad * torch.sigmoid(-inputs),
}


def compute(operator, args, kwargs):
    args, kwargs = tree_map(as_cpu, (args, kwargs))
    if operator in FORMULAS:
        return FORMULAS[operator](*widened(args), **kwargs)
    if operator.__name__.startswith("_scaled_dot_product"):
        return fused_attention(operator, args, kwargs)
    if operator.namespace == "nemo_distloss":
        with mock.patch.dict(os.environ, DISTLOSS_BACKEND="torch"):
            return operator(*args, **kwargs)
    return operator(*args, **kwargs)
