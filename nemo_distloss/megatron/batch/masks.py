"""A GPT's ``attention_mask`` of ``[rows, 1, positions, positions]``, which is 64 MiB a row at 8,192 positions."""

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from nemo_distloss.losses.batch import MicroBatch

_BLOCK = 512  # rows of a mask that are compared at a time
#: A module from any other package might read the mask in a way of its own.
_KNOWN_PACKAGES = ("megatron.core.", "nemo_distloss.", "torch.", "transformer_engine.", "apex.")
#: The attention of these modules is causal if it is given no mask.
_KNOWN_KERNELS = (
    "megatron.core.extensions.transformer_engine",
    "megatron.core.transformer.dot_product_attention",
    "nemo_distloss.",
)


def _mask_of(batch: MicroBatch) -> Tensor | None:
    mask = batch.get("attention_mask")
    return mask if isinstance(mask, Tensor) and mask.dim() == 4 else None


def attention_layers(core: LanguageModule) -> list[nn.Module]:
    return [module for module in core.modules() if hasattr(module, "core_attention")]


def _reads_no_mask(layers: list[nn.Module]) -> bool:
    """Transformer Engine's causal attention reads none."""
    return bool(layers) and all("transformer_engine" in type(layer.core_attention).__module__ for layer in layers)


def _masks_exactly_the_future(mask: Tensor) -> bool:
    positions = torch.arange(mask.shape[3])
    blocks = zip(mask.split(_BLOCK, dim=2), positions.split(_BLOCK), strict=True)
    return all(torch.equal(block, (positions > queries[:, None]).expand_as(block)) for block, queries in blocks)


def without_needless_mask(core: LanguageModule, batch: MicroBatch) -> MicroBatch:
    """Drop a mask that this stage's attention would not read, or that only says what it does without one."""
    mask = _mask_of(batch)
    if mask is None or not all(type(module).__module__.startswith(_KNOWN_PACKAGES) for module in core.modules()):
        return batch
    layers = attention_layers(core)
    for layer in layers:
        is_known = type(layer.core_attention).__module__.startswith(_KNOWN_KERNELS)
        if not is_known or getattr(layer, "attn_mask_type", None) != AttnMaskType.causal:
            return batch
    can_compare = mask.is_cpu and mask.dtype == torch.bool and mask.shape[2] == mask.shape[3]
    is_needless = _reads_no_mask(layers) or (can_compare and _masks_exactly_the_future(mask))
    return batch.updated({"attention_mask": None}) if is_needless else batch


def masks_more_than_the_future(core: LanguageModule, batch: MicroBatch) -> bool:
    """For a token that is scored, and in a mask that is read."""
    mask = _mask_of(batch)
    if mask is None or _reads_no_mask(attention_layers(core)):
        return False
    is_restricted = mask.bool().tril().any(-1).any(1)
    scored = batch.get("loss_mask")
    return bool((is_restricted if scored is None else is_restricted & (scored != 0)).any())
