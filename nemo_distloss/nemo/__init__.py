"""What plugs into NeMo 2: the loss reductions and the ``DistLoss`` callback."""

from nemo_distloss._environment import import_megatron, require_nemo

require_nemo()
import_megatron()

from nemo_distloss.nemo import implied  # noqa: E402, F401  (it watches for our reductions)
from nemo_distloss.nemo.audit import DistLossAudit  # noqa: E402
from nemo_distloss.nemo.callback import DistLoss  # noqa: E402
from nemo_distloss.nemo.reductions import (  # noqa: E402
    BERTInBatchExclusiveHardNegativesRankingLoss,
    BERTLossReduction,
    DistillationLossReduction,
    DPOLossReduction,
    HardNegativeRankingLoss,
    LossReduction,
    MaskedTokenLossReduction,
    PolicyLossReduction,
    RewardLossReduction,
)

__all__ = [
    "BERTInBatchExclusiveHardNegativesRankingLoss",
    "BERTLossReduction",
    "DPOLossReduction",
    "DistLoss",
    "DistLossAudit",
    "DistillationLossReduction",
    "HardNegativeRankingLoss",
    "LossReduction",
    "MaskedTokenLossReduction",
    "PolicyLossReduction",
    "RewardLossReduction",
]
