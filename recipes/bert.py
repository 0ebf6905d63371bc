from nemo_distloss.losses import BertLoss
from nemo_distloss.runs.config.recipe import LossChoice, Recipe
from nemo_distloss.runs.config.schema import SentenceData

RECIPE = Recipe(
    "Pretrain a BERT on masked tokens and sentence order.",
    losses={"bert": LossChoice(BertLoss(), "BERTLossReduction")},
    data="BertData",
    data_keys=SentenceData,
    reads_prose=True,
    encoder=True,
    takes_source=False,
    model_settings=lambda config: {"bert_binary_head": config.loss.add_sop_loss},
)
