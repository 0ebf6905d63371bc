"""The job that ``train`` would run on this machine, with the same keys."""

from collections.abc import Sequence

from nemo_distloss._environment import require_nemo
from nemo_distloss.cli.plan.job import Job, Sizes, padded


def of_train(words: Sequence[str], file: str | None) -> Job:
    """A config that ``train`` would refuse raises here too."""
    require_nemo()
    from nemo_distloss.recipes import recipes
    from nemo_distloss.runs.config.compose import load
    from nemo_distloss.runs.config.defaults import runs_on_gpu
    from nemo_distloss.runs.config.preview import model_and_tokenizer

    config = load(recipes(), words, file)
    settings, tokenizer = model_and_tokenizer(config)
    choice = config.definition.losses[config.loss.name]
    if choice.head is None:
        return Job(None)
    head = choice.head_options(config.loss)
    data = config.data
    has_gpu = runs_on_gpu(config.trainer)
    vocab_size = settings.get("vocab_size") or tokenizer.vocab_size
    sequences = data.micro_batch_size * choice.loss.sequences_per_example
    sizes = Sizes(
        tokens=sequences * (data.seq_length or 0) // config.parallel.cp,
        hidden_size=settings.get("hidden_size") or config.model.hidden_size or 0,
        vocab_size=vocab_size,
        tp=config.parallel.tp,
        unmasked=getattr(data, "mask_probability", 1.0),
        dtype=config.trainer.precision,
        device="gpu" if has_gpu else "cpu",
        loss="masked_token" if choice.head == "sum" else "dpo",
        schedule=head["schedule"],
        chunk_size=head["chunk_size"],
    )
    remarks = []
    if config.definition.varying_lengths:
        remarks.append("This is the most that a micro-batch can be. Shorter sequences and masked prompts cost less.")
    if config.model.teacher is not None:
        remarks.append("The teacher adds one GEMM, and as many logits as the student holds. Neither is counted here.")
    if config.trainer.accelerator == "auto" and not has_gpu:
        remarks.append("This machine has no GPU. To plan for one, set trainer.accelerator=gpu.")
    return Job(
        sizes,
        padded(vocab_size, sizes.tp),
        skip_ignored=head["skip_ignored"],
        is_frozen=config.model.lora is not None,
        obstacle=None if head["fused_head"] else "loss.fused_head is false",
        remarks=remarks,
    )
