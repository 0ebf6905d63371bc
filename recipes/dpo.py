from nemo_distloss.losses import PreferenceLoss
from nemo_distloss.runs.config.recipe import LossChoice, Recipe
from nemo_distloss.runs.config.schema import PackableData

RECIPE = Recipe(
    "Align a GPT on preference pairs.",
    losses={"dpo": LossChoice(PreferenceLoss(), "DPOLossReduction", head="per_token")},
    data="PreferenceData",
    data_keys=PackableData,
    varying_lengths=True,
    source_lr=1e-6,
    lora_lr=1e-5,
    callbacks=("Reference",),
)
