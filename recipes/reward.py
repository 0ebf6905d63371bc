from nemo_distloss.runs.config.recipe import LossChoice, OurLoss, Recipe
from nemo_distloss.runs.config.schema import PackableData

RECIPE = Recipe(
    "Train a reward model on preference pairs.",
    losses={"reward": LossChoice(OurLoss("RewardLoss", "margin center_weight"), "RewardLossReduction", head=None)},
    data="RewardData",
    data_keys=PackableData,
    varying_lengths=True,
    scores=True,
    source_lr=1e-5,
    lora_lr=1e-4,
)
