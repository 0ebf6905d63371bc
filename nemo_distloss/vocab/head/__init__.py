"""``Head``, and the plan and schedules of the fused head."""

from nemo_distloss.vocab.head.interface import Head

__all__ = ["Head"]
