"""``nemo-distloss train``: checks the config, then runs the recipe on each of its ranks."""

from argparse import Namespace
from pathlib import Path

from nemo_distloss._environment import require_nemo
from nemo_distloss.cli.launch import check_this_machine, import_nemo, is_a_rank, launch, own_rank


def train_rank(overrides: list[str], file: str | None) -> None:
    from nemo_distloss.recipes.factories import build  # isort: skip  (first: it prepares Megatron's import)
    import fiddle

    from nemo_distloss.recipes import recipes
    from nemo_distloss.runs.config.compose import load

    fiddle.build(build(load(recipes(), overrides, file)))()


def run(options: Namespace) -> int:
    require_nemo()
    from nemo_distloss.recipes import recipes
    from nemo_distloss.runs.config.compose import as_yaml, load
    from nemo_distloss.runs.config.layout import world_size
    from nemo_distloss.runs.config.preflight import check_files
    from nemo_distloss.runs.store import lock

    config = load(recipes(), options.overrides, options.config)
    if options.print_config:
        print(as_yaml(config), end="")
        return 0
    folder = Path(config.out_dir)
    logs = folder / "logs"
    if is_a_rank():
        import_nemo(logs / f"rank-{own_rank()}.log")
        train_rank(options.overrides, options.config)
        return 0
    check_this_machine(config)
    ranks = world_size(config)
    is_new = not folder.exists()
    try:
        if not is_new:  # another run may be in the middle of writing the files
            lock.acquire(folder)
        check_files(config)
        if is_new:  # only now, so that a refused run leaves no folder
            lock.acquire(folder)
        print(f"Starting recipe={config.recipe} on {ranks} rank{'s' * (ranks > 1)}; NeMo logs to {logs}/.", flush=True)
        arguments = {"overrides": options.overrides, "file": options.config}
        launch(train_rank, arguments, ranks, logs, {lock.LAUNCHER_HOLDS: str(folder)})
    finally:
        lock.release()
    return 0
