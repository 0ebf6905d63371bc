from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.runs.config.recipe import LossChoice, Recipe

RECIPE = Recipe(
    "Pretrain a GPT.",
    losses={"masked_token": LossChoice(MaskedTokenLoss(), "MaskedTokenLossReduction")},
    data="TextData",
    reads_prose=True,
    reads_indexed_files=True,
)
