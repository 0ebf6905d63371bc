from nemo_distloss.losses import PreferenceLoss
from nemo_distloss.runs.recipe import LossChoice, Recipe
from nemo_distloss.runs.schema import PairData

RECIPE = Recipe(
    "Align a GPT on preference pairs.",
    losses={"dpo": LossChoice(PreferenceLoss(), "DPOLossReduction", head="per_token")},
    data="PreferenceData",
    data_keys=PairData,
    varying_lengths=True,
    callbacks=("Reference",),
)
