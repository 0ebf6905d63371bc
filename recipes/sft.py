from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.runs.config.recipe import LossChoice, Recipe
from nemo_distloss.runs.config.schema import PackableData

RECIPE = Recipe(
    "Fine-tune a GPT on the assistant's turns of conversations.",
    losses={"masked_token": LossChoice(MaskedTokenLoss(), "MaskedTokenLossReduction")},
    data="SupervisedData",
    data_keys=PackableData,
    varying_lengths=True,
    lora_lr=2e-4,
)
