from examples.focal_loss import FocalLoss
from nemo_distloss.runs.config.recipe import LossChoice, Recipe

RECIPE = Recipe("Pretrain a GPT on the focal loss.", losses={"focal": LossChoice(FocalLoss())}, data="TextData")
