from nemo_distloss.runs.config.recipe import LossChoice, OurLoss, Recipe
from nemo_distloss.runs.config.schema import PackableData

RECIPE = Recipe(
    "Align a GPT on preference pairs.",
    losses={
        "dpo": LossChoice(
            OurLoss("PreferenceLoss", "kind beta label_smoothing gamma nll_weight mtp_weight"),
            "DPOLossReduction",
            head="per_token",
        )
    },
    data="PreferenceData",
    data_keys=PackableData,
    varying_lengths=True,
    source_lr=1e-6,
    lora_lr=1e-5,
    callbacks=("Reference",),
)
