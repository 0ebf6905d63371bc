"""Finds the reduction that ``DistLoss`` trains on, from its ``loss`` and options and the model's own reduction."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import fiddle as fdl
from nemo.collections.llm.bert import loss as nemo_bert
from nemo.lightning import megatron_parallel
from nemo.lightning.megatron_parallel import MegatronLossReduction

from nemo_distloss._names import imported, nearest
from nemo_distloss.losses import BlendLoss, Loss
from nemo_distloss.nemo import reductions as ours
from nemo_distloss.nemo.reductions import LossReduction, Reduction, as_config

#: The names of ``configs/loss``, each with its reduction and the kind of model that it suits.
NAMED: dict[str, tuple[type[Reduction], str]] = {
    "masked_token": (ours.MaskedTokenLossReduction, "a language model"),
    "dpo": (ours.DPOLossReduction, "a language model"),
    "distillation": (ours.DistillationLossReduction, "a language model"),
    "reward": (ours.RewardLossReduction, "a reward model"),
    "bert": (ours.BERTLossReduction, "a BERT"),
    "hard_negative": (ours.HardNegativeRankingLoss, "an embedding model"),
    "in_batch": (ours.BERTInBatchExclusiveHardNegativesRankingLoss, "an embedding model"),
}
_NAME_OF_NEMOS = {
    megatron_parallel.MaskedTokenLossReduction: "masked_token",
    megatron_parallel.MaskedTokenLossReductionWithLossMask: "masked_token",
    nemo_bert.BERTLossReduction: "bert",
    nemo_bert.HardNegativeRankingLoss: "hard_negative",
    nemo_bert.BERTInBatchExclusiveHardNegativesRankingLoss: "in_batch",
}
_NAME_OF = _NAME_OF_NEMOS | {kind: name for name, (kind, _) in NAMED.items()}
_OF_THE_CALLBACK = ("loss", "fused_head", "vocab_size", "val_drop_last", "schedule", "chunk_size", "skip_ignored")
_NOT_OPTIONS = ("self", "validation_step", "val_drop_last")


def _options_of(kind: Callable[..., object]) -> dict[str, inspect.Parameter]:
    if getattr(kind, "__init__", None) is object.__init__:
        return {}
    parameters = inspect.signature(kind.__init__ if inspect.isclass(kind) else kind).parameters
    return {name: parameter for name, parameter in parameters.items() if name not in _NOT_OPTIONS}


def _check_options(options: Mapping[str, Any], known: Mapping[str, inspect.Parameter], subject: str) -> None:
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values())
    for name, value in options.items():
        if name in known and isinstance(known[name].default, bool) and value not in (True, False):
            raise ValueError(f"{name} must be True or False, got {value!r}")
        if name not in known and not takes_any:
            closest = nearest(name, [*known, *_OF_THE_CALLBACK])
            raise ValueError(f"{subject} has no option {name}; the nearest is {closest}")


def check_options_exist(options: Mapping[str, Any]) -> None:
    """Before the model, and so the loss, is known."""
    kinds = (*(kind for kind, _ in NAMED.values()), ours.PolicyLossReduction)
    _check_options(options, {name: each for kind in kinds for name, each in _options_of(kind).items()}, "DistLoss")


def _settings_of(reduction: MegatronLossReduction) -> dict[str, Any]:
    """The arguments that one of NeMo's reductions, or of ours, was made with."""
    if isinstance(reduction, Reduction):
        arguments = fdl.ordered_arguments(reduction.__io__)
        return arguments.pop("options", {}) | arguments
    names = _options_of(type(reduction))
    settings = {name: getattr(reduction, name) for name in names if hasattr(reduction, name)}
    if hasattr(reduction, "cross_entropy_loss"):
        settings["label_smoothing"] = reduction.cross_entropy_loss.label_smoothing
    return settings


def _made(kind: Callable[..., Any], settings: Mapping[str, Any], options: Mapping[str, Any], subject: str) -> Any:
    _check_options(options, _options_of(kind), subject)
    return kind(**{**settings, **options})


def _by_name(name: str, options: Mapping[str, Any], own: MegatronLossReduction | None) -> Reduction:
    """A setting of the model's own reduction holds, if this one has it too and no option replaces it."""
    if name not in NAMED:
        raise ValueError(
            f"there is no loss={name}; the nearest is {nearest(name, NAMED)}. "
            f"Give one of {', '.join(NAMED)}, or the import path of a Loss."
        )
    kind, model = NAMED[name]
    inherited: Mapping[str, Any] = {}
    if type(own) in _NAME_OF:
        if (actual := NAMED[_NAME_OF[type(own)]][1]) != model:
            raise ValueError(f"loss={name} is for {model}, and this is {actual}, which has {type(own).__name__}")
        if _NAME_OF[type(own)] == name or model == "an embedding model":  # DPO's label_smoothing is another thing
            inherited = {key: value for key, value in _settings_of(own).items() if key in _options_of(kind)}
    if name == "masked_token" and "datasets" in options:
        return LossReduction(_made(BlendLoss, inherited, options, f"loss={name}"))
    return _made(kind, inherited, options, f"loss={name}")


def _by_path(path: str, options: Mapping[str, Any]) -> Reduction:
    found = imported(path)
    if callable(found) and not isinstance(found, MegatronLossReduction | Loss):
        found = _made(found, {}, options, path)
        options = {}
    if not isinstance(found, MegatronLossReduction | Loss):
        raise ValueError(f"loss={path} must be the import path of a Loss, and gives {found!r}")
    return select(found, options)


def select(loss: Any, options: Mapping[str, Any], own: MegatronLossReduction | None = None) -> Reduction:
    """Ours for a name, an import path, a ``Loss`` or a reduction, with these options. ``own`` is the model's."""
    subject = type(loss).__name__
    if isinstance(loss, str):
        return _by_path(loss, options) if "." in loss or ":" in loss else _by_name(loss.lower(), options, own)
    if isinstance(loss, Loss):
        if options:
            loss = _made(type(loss), fdl.ordered_arguments(as_config(loss)), options, subject)
        return LossReduction(loss)
    if isinstance(loss, Reduction) and not options:
        return loss
    if isinstance(loss, LossReduction):
        return LossReduction(select(loss.objective.loss, options).objective.loss, val_drop_last=loss.val_drop_last)
    if isinstance(loss, Reduction) and "datasets" not in options:
        return _made(type(loss), _settings_of(loss), options, subject)
    if type(loss) in _NAME_OF:
        return _by_name(_NAME_OF[type(loss)], options, loss)
    raise TypeError(
        f"DistLoss has no counterpart of {subject}. As its loss argument, give it one of {', '.join(NAMED)}, one of "
        "our reductions, or the formula as a nemo_distloss.losses.Loss."
    )
