"""Our MoE layer in a Megatron model."""

from nemo_distloss.megatron.moe.layer import MegatronMoe, moe_spec

__all__ = ["MegatronMoe", "moe_spec"]
