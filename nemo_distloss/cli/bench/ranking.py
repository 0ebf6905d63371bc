"""The ranking losses, beside NeMo's classes."""

from typing import Any

import torch
from torch.nn.functional import normalize

import nemo_distloss as dl
from nemo_distloss.cli.bench.measure import Case, with_gradients
from nemo_distloss.losses import in_batch_losses

_NEGATIVES, _WIDTH = 4, 768


def _beside_nemo(name: str, device: torch.device, shrink: int) -> Case:
    ours = getattr(dl, name)
    from megatron.core import parallel_state
    from nemo.collections.llm.bert import loss as stock

    parallel_state.initialize_model_parallel()
    count = 1024 // shrink
    rows = normalize(torch.randn(count * (2 + _NEGATIVES), _WIDTH, device=device), dim=-1).requires_grad_()

    def contender(kind: Any) -> Any:
        loss = kind(num_hard_negatives=_NEGATIVES)
        return with_gradients(lambda output: loss.forward({}, output)[0], rows)

    contenders = {"nemo_distloss": contender(ours), "NeMo": contender(getattr(stock, name))}
    return Case(f"{name}, {count} examples, {_NEGATIVES} negatives, width {_WIDTH}", contenders, gradients=[rows])


def hard_negative(device: torch.device, shrink: int) -> Case:
    return _beside_nemo("HardNegativeRankingLoss", device, shrink)


def in_batch(device: torch.device, shrink: int) -> Case:
    return _beside_nemo("BERTInBatchExclusiveHardNegativesRankingLoss", device, shrink)


def in_batch_large(device: torch.device, shrink: int) -> Case:
    count, shapes = 32768 // shrink, ((), (), (_NEGATIVES,))
    inputs = [normalize(torch.randn(count, *shape, _WIDTH, device=device), dim=-1).requires_grad_() for shape in shapes]
    contenders = {"nemo_distloss": with_gradients(lambda *rows: in_batch_losses(*rows).mean(), *inputs)}
    title = f"in_batch_losses, {count} examples, {_NEGATIVES} negatives, width {_WIDTH}"
    return Case(title, contenders, gradients=inputs, timed=False)
