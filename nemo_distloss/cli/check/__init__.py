"""``nemo-distloss check``: proves a layout exact against the dense fp64 formulas."""

import math
import os
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist

from nemo_distloss.cli.check.layout import Layout
from nemo_distloss.cli.check.ops import Problems, check_ops
from nemo_distloss.cli.check.post_training import check_post_training
from nemo_distloss.cli.launch import is_a_rank, launch
from nemo_distloss.cli.table import describe, table
from nemo_distloss.cli.world import join_world, leave_world, local_device, world_store


def check_rank(
    sizes: dict[str, int], loss: str | None, per_token: bool, callback: bool, on_gloo: bool = False, step: bool = False
) -> dict[str, Any]:
    layout, device = Layout(**sizes), local_device()
    verdict = None
    if step:
        from nemo_distloss.cli.check.step import check_step

        rows = list(check_step(layout, per_token))
    elif loss is None:
        join_world(world_store(), on_gloo=on_gloo)
        problems = Problems(layout, device)
        rows = sorted([*check_ops(problems), *check_post_training(problems)])
    else:
        from nemo_distloss.cli.check.schedule import check_loss

        rows, verdict = check_loss(loss, layout, per_token, callback)
    worst = torch.tensor([row[1:] for row in rows], device=device).nan_to_num(math.inf, math.inf)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    lines, failures = [("", "value", "gradient", "limit", "")], 0
    for (name, *_), (value, gradient, limit) in zip(rows, worst.tolist(), strict=True):
        failures += max(value, gradient) > limit
        lines.append(
            (
                name,
                f"{value:.1e}",
                f"{gradient:.1e}",
                f"{limit:.0e}",
                "ok" if max(value, gradient) <= limit else "MISMATCH",
            )
        )
    summary = f"{failures} of {len(rows)} rows do not match." if failures else f"All {len(rows)} rows match."
    title = f"{layout} on {dist.get_backend()}. Relative errors, the worst of any rank:"
    leave_world()
    return {
        "text": "\n".join([describe(device), title, "", table(lines), "", verdict or summary]),
        "failed": failures > 0,
    }


def run(options: Namespace) -> int:
    with_model = "--step" if options.step else options.loss and "--loss"
    if options.step and options.loss is not None:
        raise ValueError("--step checks forward_backward with PolicyLoss, so it takes no --loss")
    if options.no_callback and options.loss is None:
        raise ValueError("--no-callback concerns a NeMo reduction, so it needs --loss")
    if not with_model and (options.per_token or options.pp > 1):
        raise ValueError("--pp and --per-token concern Megatron's schedule, so they need --loss or --step")
    if with_model and options.ep > 1:
        raise ValueError(f"{with_model} runs a model without experts, so it takes no --ep")
    if with_model and options.gloo:
        raise ValueError(f"{with_model} runs Megatron, which needs a GPU for each rank, so it takes no --gloo")
    sizes = {name: getattr(options, name) for name in ("tp", "cp", "pp", "ep")}
    ranks = int(os.environ.get("WORLD_SIZE", "1")) if is_a_rank() else None
    model_ranks = max(1, options.tp * options.cp * options.pp)
    if options.dp is None:  # the ranks that are left, or as few as the experts need
        options.dp = max(1, ranks // model_ranks) if ranks else options.ep // math.gcd(options.ep, options.cp)
    layout = Layout(dp=options.dp, **sizes)
    arguments = {
        "sizes": vars(layout),
        "loss": options.loss,
        "per_token": options.per_token,
        "callback": not options.no_callback,
        "on_gloo": options.gloo,
        "step": options.step,
    }
    if ranks is None:
        if 0 < torch.cuda.device_count() < layout.ranks and not options.gloo:
            raise ValueError(f"{layout} needs {layout.ranks} GPUs; add --gloo to let its ranks share those here")
        result = launch(check_rank, arguments, layout.ranks)
    elif ranks != layout.ranks:
        raise ValueError(f"{layout} needs {layout.ranks} ranks, and {ranks} were started")
    else:
        result = check_rank(**arguments)
    if os.environ.get("RANK", "0") == "0":
        print(result["text"])
    return int(result["failed"])
