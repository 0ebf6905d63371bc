"""``distloss_bert``: masked tokens and sentence order on running text."""

from typing import Any

import nemo_run as run

from nemo_distloss.data.corpus import BertData
from nemo_distloss.nemo import BERTLossReduction
from nemo_distloss.runs import start as models
from nemo_distloss.runs.assemble import assemble, data_module


def recipe(config: Any) -> run.Partial[Any]:
    start = models.start(config)
    start.model.config.bert_binary_head = config.loss.add_sop_loss
    return assemble(config, start, data_module(BertData, config, start.tokenizer), BERTLossReduction)
