from nemo_distloss.recipes import gpt
from nemo_distloss.runs.config.recipe import Recipe
from nemo_distloss.runs.config.schema import PackableData

RECIPE = Recipe(
    "Fine-tune a GPT on the assistant's turns of conversations.",
    losses=gpt.RECIPE.losses,
    data="SupervisedData",
    data_keys=PackableData,
    varying_lengths=True,
    lora_lr=2e-4,
)
