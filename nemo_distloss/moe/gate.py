"""The projection from tokens to one logit for each expert."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nemo_distloss._autograd import no_autocast
from nemo_distloss._checks import check_count
from nemo_distloss.kernels.interface import stat_dtype


class StaysFP32(nn.Module):
    """A module whose tensors follow ``.to()`` to any device and to fp64, but never to 16 bits."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype in (torch.float16, torch.bfloat16) else moved

        return super()._apply(keep_precision, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """With ``assign=True``, torch would take over the stored dtype."""
        ours = {name: x for name, x in state.items() if name.startswith(prefix) and isinstance(x, Tensor)}
        super()._load_from_state_dict({name: x.to(stat_dtype(x.dtype)) for name, x in ours.items()}, prefix, *args)


class FP32LinearGate(StaysFP32):
    """A linear gate without a bias. Its weight and arithmetic stay fp32 through ``.bfloat16()`` and autocast."""

    def __init__(self, hidden_size: int, num_experts: int) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size)
        check_count("num_experts", num_experts)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, dtype=torch.float32))
        nn.init.normal_(self.weight, std=(0.1 / hidden_size) ** 0.5)  # small, so that routing starts out even

    def forward(self, hidden: Tensor) -> Tensor:
        dtype = stat_dtype(torch.promote_types(hidden.dtype, self.weight.dtype))
        with no_autocast(hidden.device):
            return nn.functional.linear(hidden.to(dtype), self.weight.to(dtype))
