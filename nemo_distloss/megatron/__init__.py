"""What plugs into Megatron-Core, Megatron-LM and Megatron-Bridge. Nothing here imports NeMo."""

from nemo_distloss._environment import import_megatron

import_megatron()

from nemo_distloss.megatron.head.fused_head import FusedHead  # noqa: E402
from nemo_distloss.megatron.moe.layer import moe_spec  # noqa: E402
from nemo_distloss.megatron.moe.metrics import moe_metrics  # noqa: E402
from nemo_distloss.megatron.stacks.optimizer import prepare_optimizer  # noqa: E402
from nemo_distloss.megatron.step.audit import audit  # noqa: E402
from nemo_distloss.megatron.step.forward_step import ForwardStep  # noqa: E402
from nemo_distloss.megatron.step.inference import model_hidden_states, model_log_probs, model_routed_experts  # noqa: E402
from nemo_distloss.megatron.step.objective import Objective  # noqa: E402
from nemo_distloss.megatron.step.training import forward_backward  # noqa: E402

__all__ = [
    "ForwardStep",
    "FusedHead",
    "Objective",
    "audit",
    "forward_backward",
    "model_hidden_states",
    "model_log_probs",
    "model_routed_experts",
    "moe_metrics",
    "moe_spec",
    "prepare_optimizer",
]
