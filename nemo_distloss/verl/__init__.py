"""verl's Megatron engine with the fused head. ``actor_rollout_ref.model.external_lib=nemo_distloss.verl`` selects it.

verl imports this package wherever it makes its model config, and that adds the engine to its registry.
"""

from nemo_distloss._environment import import_megatron

import_megatron()

from nemo_distloss.verl.engine import FusedHeadEngine  # noqa: E402

__all__ = ["FusedHeadEngine"]
