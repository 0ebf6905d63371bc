"""``distloss_embedding``: a BERT pooled into embeddings, trained on a ranking loss."""

from typing import Any

import nemo_run as run

from nemo_distloss.data.triplets import TripletData
from nemo_distloss.nemo import BERTInBatchExclusiveHardNegativesRankingLoss, HardNegativeRankingLoss
from nemo_distloss.recipes import models
from nemo_distloss.recipes.common import assemble, data_module
from nemo_distloss.recipes.runtime.recall import Recall

_LOSSES = {"in_batch": BERTInBatchExclusiveHardNegativesRankingLoss, "hard_negative": HardNegativeRankingLoss}


def recipe(config: Any) -> run.Partial[Any]:
    start = models.start(config, varying_lengths=True)
    start.model.config.pooled = True
    data = data_module(TripletData, config, start.tokenizer, num_hard_negatives=config.loss.num_hard_negatives)
    return assemble(config, start, data, _LOSSES[config.loss.name], [run.Config(Recall)])
