"""``nemo-distloss train``: checks the config, then runs the recipe on each of its ranks."""

from argparse import Namespace
from pathlib import Path

import torch

from nemo_distloss._environment import require_nemo
from nemo_distloss.cli.launch import is_a_rank, launch


def train_rank(overrides: list[str], file: str | None) -> None:
    from nemo_distloss.recipes.factories import build  # isort: skip  (first: it prepares Megatron's import)
    import fiddle

    from nemo_distloss.runs.config import load

    fiddle.build(build(load(overrides, file)))()


def run(options: Namespace) -> int:
    require_nemo()
    from nemo_distloss.runs.config import as_yaml, load
    from nemo_distloss.runs.validate import world_size

    config = load(options.overrides, options.config)
    ranks, gpus, accelerator = world_size(config), torch.cuda.device_count(), config.trainer.accelerator
    if options.print_config:
        print(as_yaml(config), end="")
    elif is_a_rank():
        train_rank(options.overrides, options.config)
    elif config.trainer.nodes > 1:
        raise ValueError("with trainer.nodes above 1, start this command on every node through torchrun or Slurm")
    elif (accelerator == "gpu" or (accelerator == "auto" and gpus)) and gpus < ranks:
        raise ValueError(
            f"the layout needs {ranks} GPUs, and there are {gpus}. To try it on the CPU, set trainer.accelerator=cpu "
            "and CUDA_VISIBLE_DEVICES to nothing."
        )
    else:
        if config.model.source is not None:
            from nemo_distloss.runs.source import hub_source

            hub_source(config)
        logs = Path(config.out_dir) / "logs"
        print(f"Starting recipe={config.recipe} on {ranks} rank{'s' * (ranks > 1)}; NeMo logs to {logs}/.", flush=True)
        launch(train_rank, {"overrides": options.overrides, "file": options.config}, ranks, logs)
    return 0
