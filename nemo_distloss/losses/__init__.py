"""Losses as formulas on tensors. They need torch alone."""

from nemo_distloss.losses.batch import Field
from nemo_distloss.losses.distillation import DistillationLoss
from nemo_distloss.losses.loss import HeadUse, Loss, average_losses_across_data_parallel_group
from nemo_distloss.losses.policy.formulas import kl_estimates, policy_losses
from nemo_distloss.losses.policy.loss import PolicyLoss
from nemo_distloss.losses.preference.formulas import preference_losses
from nemo_distloss.losses.preference.histogram import ScoreHistogram
from nemo_distloss.losses.preference.loss import PreferenceLoss
from nemo_distloss.losses.preference.reward import RewardLoss
from nemo_distloss.losses.ranking.formulas import hard_negative_losses, in_batch_losses
from nemo_distloss.losses.ranking.loss import RankingLoss
from nemo_distloss.losses.sequences import sequence_sums
from nemo_distloss.losses.tokens.bert import BertLoss, sentence_order_prediction_loss
from nemo_distloss.losses.tokens.blend import BlendLoss
from nemo_distloss.losses.tokens.masked_token import MaskedTokenLoss, masked_token_with_zero

__all__ = [
    "BertLoss",
    "BlendLoss",
    "DistillationLoss",
    "Field",
    "HeadUse",
    "Loss",
    "MaskedTokenLoss",
    "PolicyLoss",
    "PreferenceLoss",
    "RankingLoss",
    "RewardLoss",
    "ScoreHistogram",
    "average_losses_across_data_parallel_group",
    "hard_negative_losses",
    "in_batch_losses",
    "kl_estimates",
    "masked_token_with_zero",
    "policy_losses",
    "preference_losses",
    "sentence_order_prediction_loss",
    "sequence_sums",
]
