"""What plugs into Megatron-Core, Megatron-LM and Megatron-Bridge. Nothing here imports NeMo."""

from nemo_distloss._environment import import_megatron

import_megatron()

from nemo_distloss.megatron.forward_step import ForwardStep  # noqa: E402
from nemo_distloss.megatron.head import FusedHead  # noqa: E402
from nemo_distloss.megatron.inference import model_hidden_states, model_log_probs, model_routed_experts  # noqa: E402
from nemo_distloss.megatron.instances import prepare_optimizer  # noqa: E402
from nemo_distloss.megatron.moe import moe_spec  # noqa: E402
from nemo_distloss.megatron.moe_metrics import moe_metrics  # noqa: E402
from nemo_distloss.megatron.objective import Objective  # noqa: E402

__all__ = [
    "ForwardStep",
    "FusedHead",
    "Objective",
    "model_hidden_states",
    "model_log_probs",
    "model_routed_experts",
    "moe_metrics",
    "moe_spec",
    "prepare_optimizer",
]
