from nemo_distloss.runs.config.recipe import LossChoice, OurLoss, Recipe
from nemo_distloss.runs.config.schema import SentenceData

RECIPE = Recipe(
    "Pretrain a BERT on masked tokens and sentence order.",
    losses={"bert": LossChoice(OurLoss("BertLoss", "add_sop_loss"), "BERTLossReduction")},
    data="BertData",
    data_keys=SentenceData,
    reads_prose=True,
    encoder=True,
    takes_source=False,
    model_settings=lambda config: {"bert_binary_head": config.loss.add_sop_loss},
)
