"""Cross-entropy as a formula on a row's ``Summary``."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nemo_distloss._checks import check_range
from nemo_distloss.vocab.softmax import Summary


class Score(NamedTuple):
    """A loss, and what the same pass found out about each row for metrics, without a gradient."""

    loss: Tensor
    log_prob: Tensor
    argmax: Tensor | None


@dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        check_range("label_smoothing", self.label_smoothing, 0, 1)
        check_range("z_loss", self.z_loss, 0)

    def losses(self, rows: Summary) -> Tensor:
        losses = 0 - rows.log_prob  # not a negation, which would leave -0 at ignored rows
        if rows.mean_log_prob is not None:
            losses = (1 - self.label_smoothing) * losses - self.label_smoothing * rows.mean_log_prob
        if rows.log_sum_exp is not None:
            losses = losses + self.z_loss * rows.log_sum_exp.square()
        return losses

    def gradient(self, rows: Summary, weights: Tensor) -> Summary:
        """The gradient of ``(weights * losses).sum()``, for the fused head, which needs it during forward."""
        return Summary(
            log_prob=(self.label_smoothing - 1) * weights,
            log_sum_exp=None if rows.log_sum_exp is None else 2 * self.z_loss * weights * rows.log_sum_exp,
            mean_log_prob=None if rows.mean_log_prob is None else -self.label_smoothing * weights,
        )
