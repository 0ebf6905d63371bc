"""``nemo-distloss plan``: what the head of a job will cost beside the stock one, and which settings are refused."""

import contextlib
import dataclasses
import json
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from nemo_distloss import _console
from nemo_distloss.cli.plan import costs
from nemo_distloss.cli.plan.job import SIZE_KEYS, Job, Sizes, of_sizes
from nemo_distloss.cli.plan.own_recipe import of_train
from nemo_distloss.cli.table import table
from nemo_distloss.recipes import recipes

_MIB = 2**20


def _job(words: list[str], file: str | None) -> Job:
    named = [word.removeprefix("recipe=") for word in words if re.match(r"recipe=|[^=]*(\(|$)", word)]
    if named and named[0].lower() not in recipes():
        if file is not None or len(named) > 1:
            raise ValueError(
                f"{named[0]} stands for one of NeMo's recipes, which takes no --config and no other recipe"
            )
        with _console.diverted(Path(os.devnull)):
            from nemo_distloss.cli.plan.stock_recipe import of_stock_recipe

            return of_stock_recipe(named[0], [word for word in words if word.removeprefix("recipe=") != named[0]])
    keys = {word.partition("=")[0].lower() for word in words}
    sizes = sorted(keys & (SIZE_KEYS.keys() - {"loss"}))
    if sizes and (file or named or any("." in key for key in keys)):
        raise ValueError(f"plan takes sizes or the keys of train, and got both: leave out {', '.join(sizes)}")
    if sizes or not (keys or file):
        return of_sizes(words)
    with contextlib.redirect_stdout(sys.stderr):
        return of_train([word if "=" in word else f"recipe={word}" for word in words], file)


def _head(job: Job, sizes: Sizes) -> tuple[list[str], dict[str, Any]]:
    ours = costs.from_logits(job, sizes) if job.obstacle else costs.fused(job, sizes)
    stock = costs.stock(job, sizes)
    rows = [("", "MiB held", "MiB moved", "GEMMs")]
    for name, each in {"nemo_distloss": ours, "Megatron, unfused": stock}.items():
        rows.append((name, f"{each.memory / _MIB:,.1f}", f"{each.moved / _MIB:,.0f}", f"{each.gemms:.3g}"))
    lines = [
        f"One rank's micro-batch is {sizes.tokens:,} tokens, {sizes.unmasked:.0%} unmasked, in {sizes.dtype} "
        f"on a {sizes.device.upper()}.",
        f"The hidden size is {sizes.hidden_size:,}, and the vocabulary {sizes.vocab_size:,}, at TP {sizes.tp}.",
        f"The head does not fuse: {job.obstacle}."
        if job.obstacle
        else f"The head fuses, with schedule={ours.schedule!r}.",
        "",
        table(rows),
        "",
        "These are one rank's counts, beyond the gradients and outside the GEMMs.",
    ]
    figures: dict[str, Any] = {"fuses": not job.obstacle, "schedule": ours.schedule, "obstacle": job.obstacle}
    for prefix, each in {"": ours, "stock_": stock}.items():
        figures |= {f"{prefix}memory_bytes": each.memory, f"{prefix}moved_bytes": each.moved}
    return lines, figures | {"sizes": dataclasses.asdict(sizes)}


def run(options: Namespace) -> int:
    job = _job(options.overrides, options.config)
    if job.sizes is None:
        lines = ["The head does not fuse: this job has no loss of ours over a vocabulary."]
        figures: dict[str, Any] = {"fuses": False, "schedule": None}
    else:
        lines, figures = _head(job, job.sizes)
    lines += job.remarks
    lines += [f"Refused: {setting}." for setting in job.refused] or ["No setting is refused."]
    if job.refused_by_moe_layer is not None:
        refusals = [f"Refused if you choose our MoE layer: {setting}." for setting in job.refused_by_moe_layer]
        lines += refusals or ["Our MoE layer takes these settings too."]
    refused = {"refused": list(job.refused), "refused_by_moe_layer": list(job.refused_by_moe_layer or ())}
    print("\n".join([*lines, json.dumps(figures | refused)]))
    return 0
