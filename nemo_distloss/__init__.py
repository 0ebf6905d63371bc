"""The loss layer of Megatron-Core and NeMo 2, exact at every parallel layout.

Importing this package needs torch alone. The NeMo names load NeMo on first use.
"""

import importlib
from typing import Any

from nemo_distloss import _quiet as _quiet  # first, before torch is imported
from nemo_distloss import stored as stored  # from here on, what older checkpoints name can be imported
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

_NEMO_NAMES = (
    "BERTInBatchExclusiveHardNegativesRankingLoss",
    "BERTLossReduction",
    "DPOLossReduction",
    "DistLoss",
    "DistillationLossReduction",
    "HardNegativeRankingLoss",
    "MaskedTokenLossReduction",
    "PolicyLossReduction",
)


def __getattr__(name: str) -> Any:
    if name in _NEMO_NAMES:
        return getattr(importlib.import_module("nemo_distloss.nemo"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
