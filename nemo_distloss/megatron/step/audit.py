"""Measures how unevenly a stock loss weighs tokens, in a job that does not train on ours."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from megatron.core.num_microbatches_calculator import get_num_microbatches
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.megatron.stacks.model import groups_of, language_model
from nemo_distloss.megatron.step.forward_step import ForwardStep

_METRICS = ("audit/weight_ratio", "audit/effective_share")


def unevenness(counts: Sequence[Tensor], group: ProcessGroup | None, divides_once: bool) -> dict[str, Tensor]:
    """From the unmasked tokens of this rank's slice of each micro-batch, over the DP and CP ranks of ``group``.

    A mean of means weighs a token by one over its slice's count. ``weight_ratio`` is the largest weight over the
    smallest. ``effective_share`` is Kish's effective sample size, (sum w) ** 2 / sum (w ** 2), over the tokens.
    """
    if divides_once:
        return dict.fromkeys(_METRICS, counts[0].new_ones((), dtype=torch.float64))
    tokens = all_gather(torch.stack(list(counts)).detach().double().flatten(), group)
    has_tokens = tokens > 0
    ratio = tokens.max() / torch.where(has_tokens, tokens, torch.inf).min()
    share = has_tokens.sum().square() / (torch.where(has_tokens, 1 / tokens, 0).sum() * tokens.sum())
    return {name: torch.where(has_tokens.any(), value, 1) for name, value in zip(_METRICS, (ratio, share), strict=True)}


def _count_of(loss_func: Callable[..., Any], result: Sequence[Any]) -> Tensor:
    """The older convention returns a mean, and no count."""
    if len(result) == 3:
        return torch.as_tensor(result[1], device=result[0].device).reshape(())
    mask = getattr(loss_func, "keywords", {}).get("loss_mask", next(iter(getattr(loss_func, "args", ())), None))
    if not isinstance(mask, Tensor):
        raise ValueError(
            "audit needs a loss function that returns (sum, count, report), or that is partial(loss_func, loss_mask)"
        )
    return mask.sum()


def audit(forward_step: Callable[..., Any], num_microbatches: int | None = None) -> Callable[..., Any]:
    """Wrap a forward step of Megatron-LM or Megatron-Bridge. It trains as before, and logs two more metrics.

    They are ``audit/weight_ratio`` and ``audit/effective_share``, which are both 1 if all tokens weigh the same.

    Args:
        num_microbatches: In each step. ``None`` asks Megatron's micro-batch calculator.
    """
    if isinstance(forward_step, ForwardStep):
        raise TypeError("audit is for a stock forward step. ForwardStep weighs all tokens of a step the same.")
    counts: list[Tensor] = []

    def with_metrics(loss_func: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        *scaled, report = result = loss_func(*args, **kwargs)
        counts.append(_count_of(loss_func, result))
        # Both loops add up each key's [sum, count] over the step, so only its last micro-batch reports anything.
        metrics = dict.fromkeys(_METRICS, torch.zeros(2, device=scaled[0].device))
        if len(counts) == (num_microbatches or get_num_microbatches()):
            divides_once = len(result) == 3 and language_model(model).config.calculate_per_token_loss
            found = unevenness(counts, groups_of(model).dp_cp, divides_once)
            metrics = {name: torch.stack([value, torch.ones_like(value)]).float() for name, value in found.items()}
            counts.clear()
        return *scaled, {**report, **metrics}

    @wraps(forward_step)  # Bridge reads the signature, to know whether to pass its state
    def audited(*args: Any, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        output, loss_func = forward_step(*args, **kwargs)
        model = next(each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module))
        return output, partial(with_metrics, loss_func, model) if model.training else loss_func

    return audited
