"""``nemo-distloss eval``: a run's loss on what it has held out, or on another file."""

import json
import os
import tempfile
from argparse import Namespace
from pathlib import Path

from nemo_distloss import _console
from nemo_distloss._environment import require_nemo
from nemo_distloss.cli.launch import check_this_machine, import_nemo, is_a_rank, launch, own_rank


def eval_rank(checkpoint: str, overrides: list[str]) -> dict[str, object]:
    from nemo_distloss.recipes.factories import for_this_machine  # isort: skip  (first: it prepares Megatron's import)
    import fiddle

    from nemo_distloss.recipes import recipes
    from nemo_distloss.runs.build.evaluation import Evaluation, assemble_evaluation
    from nemo_distloss.runs.config.evaluation import evaluated
    from nemo_distloss.runs.store.checkpoints import step_of

    subject = evaluated(recipes(), checkpoint, None, overrides)
    with tempfile.TemporaryDirectory() as scratch:
        task = fiddle.build(for_this_machine(assemble_evaluation(subject, scratch), subject.config))
        evaluation = next(each for each in task.keywords["trainer"].callbacks if isinstance(each, Evaluation))
        evaluation.evaluated = subject
        task()
    step = step_of(subject.checkpoint) if "step=" in subject.checkpoint.name else None
    return {"checkpoint": str(subject.checkpoint), "step": step, **evaluation.result}


def run(options: Namespace) -> int:
    require_nemo()
    from nemo_distloss.models.hub.tokenizer_files import open_saved_tokenizer
    from nemo_distloss.recipes import recipes
    from nemo_distloss.runs.config.evaluation import evaluated
    from nemo_distloss.runs.config.layout import world_size

    subject = evaluated(recipes(), options.run, options.checkpoint, options.overrides)
    open_saved_tokenizer(subject.run / "tokenizer", subject.record["tokenizer_files"])
    arguments = {"checkpoint": str(subject.checkpoint), "overrides": options.overrides}
    if is_a_rank():
        import_nemo(Path(os.devnull))
        result = eval_rank(**arguments)
    else:
        check_this_machine(subject.config)
        result = launch(eval_rank, arguments, world_size(subject.config))
    if not is_a_rank() or own_rank() == 0:
        _console.note(json.dumps(result))
    return 0
