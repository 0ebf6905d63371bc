"""``distloss_dpo``: the DPO family on preference pairs."""

from typing import Any

import nemo_run as run

from nemo_distloss.data.preference import PreferenceData
from nemo_distloss.nemo import DPOLossReduction
from nemo_distloss.runs import start as models
from nemo_distloss.runs.assemble import assemble, data_module
from nemo_distloss.runs.reference import Reference
from nemo_distloss.runs.schema import Config


def recipe(config: Config) -> run.Partial[Any]:
    start = models.start(config, varying_lengths=True)
    data = data_module(PreferenceData, config, start.tokenizer)
    return assemble(config, start, data, DPOLossReduction, [run.Config(Reference)])
