from nemo_distloss.runs.config.recipe import LossChoice, OurLoss, Recipe

RECIPE = Recipe(
    "Pretrain a GPT.",
    losses={
        "masked_token": LossChoice(
            OurLoss("MaskedTokenLoss", "label_smoothing z_loss average"), "MaskedTokenLossReduction"
        )
    },
    data="TextData",
    reads_prose=True,
    reads_indexed_files=True,
)
