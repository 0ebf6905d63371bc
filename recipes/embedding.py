"""``distloss_embedding``: a BERT pooled into embeddings, trained on a ranking loss."""

from typing import Any

import nemo_run as run

from nemo_distloss.data.triplets import TripletData
from nemo_distloss.nemo import BERTInBatchExclusiveHardNegativesRankingLoss, HardNegativeRankingLoss
from nemo_distloss.runs import start as models
from nemo_distloss.runs.assemble import assemble, data_module
from nemo_distloss.runs.recall import Recall

_LOSSES = {"in_batch": BERTInBatchExclusiveHardNegativesRankingLoss, "hard_negative": HardNegativeRankingLoss}


def recipe(config: Any) -> run.Partial[Any]:
    start = models.start(config, varying_lengths=True)
    start.model.config.pooled = True
    data = data_module(TripletData, config, start.tokenizer, num_hard_negatives=config.loss.num_hard_negatives)
    return assemble(config, start, data, _LOSSES[config.loss.name], [run.Config(Recall)])
