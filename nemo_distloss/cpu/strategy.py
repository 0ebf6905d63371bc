"""NeMo's strategy, on gloo ranks."""

import os

import torch.distributed as dist
from nemo.collections import llm
from nemo.lightning import MegatronStrategy

from nemo_distloss._console import say
from nemo_distloss._storable import storable
from nemo_distloss.cpu.mode import enable
from nemo_distloss.distributed.loopback import loopback_interface, loopback_store


@storable
class CpuStrategy(MegatronStrategy):
    """Switches the CPU mode on when a run starts, and not when it is merely configured or loaded."""

    def connect(self, model: llm.GPTModel) -> None:
        enable()
        super().connect(model)

    def setup_distributed(self) -> None:
        if dist.is_initialized():  # as in a trainer.test that follows trainer.fit
            super().setup_distributed()
            return
        self.set_world_ranks()
        cluster = self.cluster_environment
        if self.num_nodes == 1 and not dist.is_torchelastic_launched():  # torchrun brings a store of its own
            self.store = loopback_store(cluster.main_port, cluster.global_rank(), cluster.world_size())
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface())
        super().setup_distributed()
        ranks = f"{self.world_size} gloo rank{'s' * (self.world_size > 1)}"
        say(f"No GPU: nemo_distloss.cpu runs Megatron and NeMo on {ranks}.")
