"""Opens the files that a run is about to rely on, as far as that needs no NeMo and so no rank."""

from pathlib import Path

from nemo_distloss.models.checkpoint.context import read_context
from nemo_distloss.models.checkpoint.vetting import check_index
from nemo_distloss.runs.config.schema import Config
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import last_checkpoint, nemo_checkpoint
from nemo_distloss.runs.store.reference_file import REFERENCE, read_reference


def check_nothing_was_lost(run: Path) -> None:
    """Before its first checkpoint, a run may simply start again."""
    signs = files.HAS_SAVED, "loss.png"  # a run of format 1 leaves only its curve and its validations
    had_one = any((run / name).exists() for name in signs) or files.read_lines(run / files.VALIDATION)
    steps = len(files.read_lines(run / files.METRICS))
    if steps and had_one and last_checkpoint(run) is None and not any(run.glob("checkpoints/*-unfinished")):
        raise ValueError(
            f"{run} has the metrics of {steps} steps, but its checkpoints/ is missing or empty: restore it, "
            "or choose another out_dir"
        )


def _check_tokenizer(name: str | None) -> None:
    if name and name not in ("bytes", "words") and Path(name).is_dir():
        from nemo_distloss.models.hub.tokenizer_files import open_tokenizer

        open_tokenizer(name)


def _check_source(source: str, config: Config) -> None:
    from nemo_distloss.runs.config.source import hub_source, origin_of_source  # which imports transformers

    if (checkpoint := nemo_checkpoint(Path(source))) is None:
        hub_source(config)
        if not config.data.tokenizer:
            _check_tokenizer(source)
    else:
        check_index(checkpoint / "weights", config.model.trust_checkpoint)
        read_context(checkpoint)
        origin_of_source(source, files.FORMAT)


def check_files(config: Config) -> None:
    run = Path(config.out_dir)
    source = config.model.source
    check_nothing_was_lost(run)
    if checkpoint := last_checkpoint(run):
        check_index(checkpoint / "weights", config.model.trust_checkpoint)
        read_reference(run / REFERENCE)
    if config.model.teacher is not None:
        from nemo_distloss.runs.config.source import fit_to_teacher  # which imports transformers

        fit_to_teacher(config)
    if source is not None:
        _check_source(source, config)
    _check_tokenizer(config.data.tokenizer)
    if file := getattr(config.data, "chat_template", None):
        from nemo_distloss.data.chat.template_file import read_chat_template

        read_chat_template(file)
