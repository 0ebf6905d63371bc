"""Prints the Slurm job for a Llama-3-8B-sized run on four nodes. With ``--submit``, on a login node, it submits it.

python examples/slurm.py SHARED_FOLDER CORPUS.jsonl TOKENIZER

The corpus must lie in the folder, which every node sees. Submit again to resume.
"""

import sys
from pathlib import Path

from nemo_distloss.recipes.factories import distloss_gpt

# isort: split
import nemo_run as run

NODES, GPUS = 4, 8


def launch(folder, corpus, tokenizer, submit=False):
    # Each submission runs in a new working directory, so the paths are absolute, and mounted.
    folder, corpus = Path(folder).resolve(), Path(corpus).resolve()
    recipe = distloss_gpt(
        overrides=f"model=llama3_8b data=long_text trainer=large parallel=node parallel.dp=8 trainer.nodes={NODES} "
        f"data.path={corpus} data.tokenizer={tokenizer} data.cache_dir={folder}/tokens out_dir={folder}/llama"
    )
    executor = run.SlurmExecutor(
        account="my-account",
        partition="my-partition",
        nodes=NODES,
        ntasks_per_node=GPUS,
        gpus_per_node=GPUS,
        time="04:00:00",
        container_image="my-image-with-nemo-distloss",
        container_mounts=[f"{folder}:{folder}"],
        packager=run.Packager(),  # the image has the code
        tunnel=run.LocalTunnel(job_dir=f"{folder}/jobs"),
    )
    run.run(recipe, executor, name="llama", dryrun=not submit, detach=True)
    return recipe


if __name__ == "__main__":
    launch(*sys.argv[1:4], submit="--submit" in sys.argv)
