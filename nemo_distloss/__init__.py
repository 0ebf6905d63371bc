"""The loss layer of Megatron-Core and NeMo 2, exact at every parallel layout.

It needs torch alone. Each name is imported on first use, and only the NeMo names load NeMo.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nemo_distloss import _quiet as _quiet  # first, before torch is imported
from nemo_distloss import stored as stored  # from here on, what older checkpoints name can be imported

if TYPE_CHECKING:
    from nemo_distloss.vocab.cross_entropy import cross_entropy, dist_cross_entropy, linear_cross_entropy
    from nemo_distloss.vocab.divergence import divergence, linear_divergence
    from nemo_distloss.vocab.embedding import Embedding1D, VocabParallelEmbedding1D
    from nemo_distloss.vocab.geometry import Vocab
    from nemo_distloss.vocab.head import Head
    from nemo_distloss.vocab.log_probs import (
        compute_log_probs,
        linear_compute_log_probs,
        linear_log_probs_at,
        linear_token_log_probs,
        log_probs_at,
        token_log_probs,
        vocab_parallel_log_softmax,
    )

__version__ = "0.2.0.dev0"

# The NeMo names are left out, so that a star import works with torch alone.
__all__ = [
    "Embedding1D",
    "Head",
    "Vocab",
    "VocabParallelEmbedding1D",
    "compute_log_probs",
    "cross_entropy",
    "dist_cross_entropy",
    "divergence",
    "linear_compute_log_probs",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs_at",
    "linear_token_log_probs",
    "log_probs_at",
    "token_log_probs",
    "vocab_parallel_log_softmax",
]

_VOCAB_MODULES = ("cross_entropy", "divergence", "embedding", "log_probs")
_NEMO_NAMES = (
    "BERTInBatchExclusiveHardNegativesRankingLoss",
    "BERTLossReduction",
    "DPOLossReduction",
    "DistLoss",
    "DistillationLossReduction",
    "HardNegativeRankingLoss",
    "MaskedTokenLossReduction",
    "PolicyLossReduction",
    "RewardLossReduction",
)


def __getattr__(name: str) -> Any:
    """The command line's help and its check of keys must not wait for torch."""
    if name not in (*__all__, *_NEMO_NAMES):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = ["nemo"] if name in _NEMO_NAMES else [f"vocab.{module}" for module in _VOCAB_MODULES]
    modules = (importlib.import_module(f"{__name__}.{home}") for home in homes)
    globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
