from nemo_distloss.runs.config.recipe import LossChoice, OurLoss, Recipe

_FIELDS = "num_hard_negatives scale label_smoothing in_batch gather clamp_scores matryoshka_dims pool"

RECIPE = Recipe(
    "Train text embeddings on a ranking loss.",
    losses={
        "in_batch": LossChoice(
            OurLoss("RankingLoss", _FIELDS, {"gather": True, "pool": "step"}),
            "BERTInBatchExclusiveHardNegativesRankingLoss",
            fixed=("in_batch",),
            renamed={"gather": "global_in_batch_negatives"},
            head=None,
        ),
        "hard_negative": LossChoice(
            OurLoss("RankingLoss", _FIELDS, {"scale": 50.0, "in_batch": False}),
            "HardNegativeRankingLoss",
            fixed=("in_batch", "gather", "clamp_scores", "pool"),
            head=None,
        ),
    },
    data="TripletData",
    tokenizer="words",  # a tiny model learns no retrieval from bytes
    varying_lengths=True,
    encoder=True,
    embeds=True,
    callbacks=("Recall",),
    model_settings=lambda config: {"pooled": True},
    data_options=lambda config: {"num_hard_negatives": config.loss.num_hard_negatives},
)
