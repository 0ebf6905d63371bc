"""NeMo's GPT as a reward model."""

from nemo_distloss._storable import storable
from nemo_distloss.megatron.head.score import add_score_layer
from nemo_distloss.models.layers.base import GptSubclass
from nemo_distloss.models.layers.lora import LoraModel
from nemo_distloss.nemo.reductions import Reduction, RewardLossReduction


@storable
class RewardModel(GptSubclass):
    """It gives one score for each token. Its config must not tie the embeddings."""

    def configure_model(self, vp_stage: int | None = None) -> None:
        if not hasattr(self, "module"):
            super().configure_model(vp_stage)
            add_score_layer(self.module)

    @property
    def training_loss_reduction(self) -> Reduction:
        self._training_loss_reduction: Reduction = self._training_loss_reduction or RewardLossReduction()
        return self._training_loss_reduction

    @property
    def validation_loss_reduction(self) -> Reduction:
        self._validation_loss_reduction: Reduction = self._validation_loss_reduction or RewardLossReduction(True)
        return self._validation_loss_reduction


@storable
class LoraRewardModel(LoraModel, RewardModel):
    """Its score layer is trained beside the adapters."""

    def configure_model(self, vp_stage: int | None = None) -> None:
        super().configure_model(vp_stage)
        if self.module.post_process:
            self.module.output_layer.requires_grad_()
