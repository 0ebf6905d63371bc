"""A mixture-of-experts layer. It needs torch alone; ``nemo_distloss.megatron.moe_spec`` puts it in a model."""

from nemo_distloss.moe.balance import ExpertBias
from nemo_distloss.moe.experts import Experts, ModuleExperts
from nemo_distloss.moe.gate import FP32LinearGate
from nemo_distloss.moe.layer import MoeLayer
from nemo_distloss.moe.router import NormalNoise, Top1Router, Top2Router, TopKRouter, UniformJitter

__all__ = [
    "ExpertBias",
    "Experts",
    "FP32LinearGate",
    "ModuleExperts",
    "MoeLayer",
    "NormalNoise",
    "Top1Router",
    "Top2Router",
    "TopKRouter",
    "UniformJitter",
]
