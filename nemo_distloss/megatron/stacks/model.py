"""Finds the parts of a wrapped Megatron model, and its process groups."""

import dataclasses
import inspect
from collections.abc import Iterator
from types import SimpleNamespace

import megatron.core
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from torch import nn

from nemo_distloss.distributed.groups import STEP_GROUPS, Groups, Kind

RELEASE = tuple(map(int, megatron.core.__version__.split(".")[:2]))
#: From Megatron-Core 0.16. In per-token mode its MoE layer then weighs a loss by the real tokens, not by all positions.
MODELS_TAKE_PADDING = "padding_mask" in inspect.signature(GPTModel.forward).parameters

_FSDP_FLAGS = ("use_megatron_fsdp", "use_custom_fsdp")
_FSDP_MARKS = ("__fsdp_param__", "_mfsdp_parameter_group", "is_torch_fsdp2_param", "device_mesh")  # on a weight


def _wrappers(model: nn.Module | None) -> Iterator[nn.Module]:
    while model is not None:
        yield model
        model = getattr(model, "module", None)


def language_model(model: nn.Module) -> LanguageModule:
    """The Megatron model inside wrappers such as DDP and ``Float16Module``, or ``None``."""
    return next((part for part in _wrappers(model) if isinstance(part, LanguageModule)), None)


def is_reward_model(core: LanguageModule) -> bool:
    return getattr(core.config, "is_reward_model", False)


def has_output_layer(core: LanguageModule) -> bool:
    """One that makes logits."""
    return core is not None and core.post_process and hasattr(core, "output_layer") and not is_reward_model(core)


def data_parallel_wrapper(model: nn.Module) -> DistributedDataParallel:
    """Megatron's DDP among the wrappers, or ``None``."""
    return next((part for part in _wrappers(model) if hasattr(type(part), "finish_grad_sync")), None)


def _is_fsdp(part: nn.Module) -> bool:
    is_named_so = any("FullySharded" in kind.__name__ or "FSDP" in kind.__name__ for kind in type(part).__mro__)
    configs = (getattr(part, name, None) for name in ("ddp_config", "config"))
    return is_named_so or any(getattr(config, flag, False) for config in configs for flag in _FSDP_FLAGS)


def is_under_fsdp(model: nn.Module) -> bool:
    return any(map(_is_fsdp, _wrappers(model)))


def fsdp_wrapper(model: nn.Module) -> nn.Module | None:
    """Under Megatron's FSDP or torch's, the module that holds all of its hooks. Otherwise ``None``."""
    core = language_model(model)
    weight = core.shared_embedding_or_output_weight() if core.share_embeddings_and_output_weights else None
    weights = [weight, *core.output_layer.parameters()]
    if is_under_fsdp(model) or any(hasattr(each, mark) for each in weights for mark in _FSDP_MARKS):
        wrappers = (part for part in _wrappers(model) if type(part).__module__.startswith(("megatron.", "torch.")))
        return next(wrappers, core)
    return None


def is_hybrid(core: LanguageModule) -> bool:
    """By name, because only newer releases have the class."""
    return any(kind.__name__ == "HybridModel" for kind in type(core).__mro__)


def _forward_names(kind: type) -> tuple[set[str], bool]:
    """The arguments that a class's own ``forward`` names, and whether it passes others on."""
    if "forward" not in vars(kind):
        return set(), True
    parameters = inspect.signature(vars(kind)["forward"]).parameters
    return set(parameters), any(each.kind == each.VAR_KEYWORD for each in parameters.values())


def forward_takes(model: nn.Module, argument: str) -> bool:
    """Whether the argument gets through the wrappers and subclasses to a ``forward`` that names it."""
    for part in _wrappers(model):
        for kind in type(part).__mro__[: type(part).__mro__.index(nn.Module)]:
            names, passes_on = _forward_names(kind)
            if argument in names:
                return True
            if not passes_on:
                return False
    return False


def groups_of(model: nn.Module, *also_needed: Kind) -> Groups:
    """The model's own groups. Ask at each step: Megatron-Bridge may give it others for validation."""
    core = language_model(model)
    ddp = data_parallel_wrapper(model)
    of_ddp = SimpleNamespace(dp=getattr(ddp, "dp_group", None), dp_cp=getattr(ddp, "dp_cp_group", None))
    groups = Groups.find(getattr(core, "pg_collection", None), of_ddp, needed=(*STEP_GROUPS, *also_needed))
    if groups.cp is None or not is_hybrid(core):
        return groups
    return dataclasses.replace(groups, cp_layout=getattr(core.config, "linear_cp_layout", "zigzag"))
