"""Brings a batch's padding mask to our MoE layers, for which Megatron-Core 0.15 has no argument.

It travels as the decoder's ``context_mask``, which a GPT does not use. Being an argument of each layer, it is
kept with its micro-batch, so a layer that is recomputed in backward gets the right one.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from nemo_distloss.megatron.instances import language_model, overridden
from nemo_distloss.megatron.moe import MegatronMoe


def _pass_on(layer: Any, _: Any, arguments: dict[str, Any]) -> None:
    layer.mlp.padding_mask = arguments.get("context_mask")


def routing_without(padding_mask: Tensor | None, model: Any) -> AbstractContextManager[Any]:
    """Inside the block, ``model`` routes none of these ``[batch, positions]``."""
    if padding_mask is None:
        return nullcontext()
    decoder = language_model(model).decoder
    layers = [layer for layer in decoder.layers if isinstance(getattr(layer, "mlp", None), MegatronMoe)]
    if not layers:
        return nullcontext()
    for layer in layers:
        if layer.recompute_mlp:
            raise ValueError("recomputing 'mlp' would lose the batch's padding_mask: put 'moe' in recompute_modules")
        if _pass_on not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_pass_on, with_kwargs=True)
    return overridden(decoder, "forward", partial(decoder.forward, context_mask=padding_mask))
