"""Losses as formulas on tensors. They need torch alone."""

from nemo_distloss.losses.batch import Field
from nemo_distloss.losses.bert import BertLoss, sentence_order_prediction_loss
from nemo_distloss.losses.blend import BlendLoss
from nemo_distloss.losses.distillation_loss import DistillationLoss
from nemo_distloss.losses.histogram import ScoreHistogram
from nemo_distloss.losses.loss import Loss, average_losses_across_data_parallel_group
from nemo_distloss.losses.masked_token import MaskedTokenLoss, masked_token_with_zero
from nemo_distloss.losses.policy_formulas import kl_estimates, policy_losses
from nemo_distloss.losses.policy_loss import PolicyLoss
from nemo_distloss.losses.preference_formulas import preference_losses
from nemo_distloss.losses.preference_loss import PreferenceLoss
from nemo_distloss.losses.ranking_formulas import hard_negative_losses, in_batch_losses
from nemo_distloss.losses.ranking_loss import RankingLoss
from nemo_distloss.losses.sequences import sequence_sums

__all__ = [
    "BertLoss",
    "BlendLoss",
    "DistillationLoss",
    "Field",
    "Loss",
    "MaskedTokenLoss",
    "PolicyLoss",
    "PreferenceLoss",
    "RankingLoss",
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
