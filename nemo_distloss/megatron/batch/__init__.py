"""Takes a micro-batch from the data iterator to the model."""

from nemo_distloss.megatron.batch.forward import gpt_forward

__all__ = ["gpt_forward"]
