"""``distloss_gpt`` and ``distloss_moe``: next-token pretraining, which differ only in the ``model`` group."""

from typing import Any

import nemo_run as run
from nemo.collections import llm

from nemo_distloss.data.corpus import TextData
from nemo_distloss.nemo import MaskedTokenLossReduction
from nemo_distloss.runs import start as models
from nemo_distloss.runs.assemble import assemble, data_module
from nemo_distloss.runs.schema import Config
from nemo_distloss.runs.validate import indexed_prefix


def recipe(config: Config) -> run.Partial[Any]:
    start, data, prefix = models.start(config), config.data, indexed_prefix(config.data.path)
    if prefix is None:
        return assemble(config, start, data_module(TextData, config, start.tokenizer), MaskedTokenLossReduction)
    indexed = run.Config(
        llm.PreTrainingDataModule,
        paths=[prefix],
        tokenizer=start.tokenizer,
        seq_length=data.seq_length,
        micro_batch_size=data.micro_batch_size,
        global_batch_size=data.global_batch_size,
        split=f"{1 - data.validation_fraction:f},{data.validation_fraction:f},0",
        seed=config.trainer.seed,
        index_mapping_dir=data.cache_dir,
    )
    result = assemble(config, start, indexed, MaskedTokenLossReduction)
    # NeMo's module repeats its validation split for as many steps as it is asked for.
    steps = max(1, data.max_validation_samples // data.global_batch_size)
    result.trainer.limit_val_batches, result.trainer.limit_test_batches = steps if data.validation_fraction else 0, 0
    return result
