"""``nemo-distloss bench``: time and extra peak memory of forward plus backward, beside the peers.

Each case runs in a fresh process, so that none inherits another's heap or Megatron's state.
"""

import importlib
import importlib.util
import sys
from argparse import Namespace
from functools import partial
from typing import Any, NamedTuple

import torch

from nemo_distloss._checks import check_choice, check_count
from nemo_distloss.cli.bench.measure import measure
from nemo_distloss.cli.launch import launch
from nemo_distloss.cli.table import describe, table
from nemo_distloss.cli.world import join_world, local_device, world_store


class Entry(NamedTuple):
    function: str  # module.function
    needs: str = "torch"  # a package
    ranks: int = 1
    shape: tuple[int, int, int] | None = None  # of a head: tokens, hidden size, vocabulary
    needs_gpu: bool = False


CASES = {
    "cross_entropy": Entry("softmax.cross_entropy"),
    "cross_entropy_tp2": Entry("softmax.cross_entropy", ranks=2),
    "linear_cross_entropy": Entry("head.linear_cross_entropy"),
    "linear_cross_entropy_2k": Entry("head.linear_cross_entropy", shape=(2048, 4096, 131072), needs_gpu=True),
    "linear_cross_entropy_32k": Entry("head.linear_cross_entropy", shape=(32768, 2048, 151936), needs_gpu=True),
    # One rank of Llama 3 at TP 4 and CP 2.
    "linear_cross_entropy_shard": Entry("head.linear_cross_entropy", shape=(4096, 4096, 32064), needs_gpu=True),
    "linear_cross_entropy_ignored": Entry("head.linear_cross_entropy_ignored"),
    "sum_over_tokens": Entry("head.sum_over_tokens"),
    "linear_token_log_probs": Entry("head.linear_token_log_probs"),
    "linear_long": Entry("head.linear_long"),
    "sequence_log_probs": Entry("head.sequence_log_probs"),
    "policy_loss": Entry("post_training.policy_loss"),
    "zero_advantages": Entry("skipping.zero_advantages"),
    "support": Entry("skipping.support"),
    "grpo_step": Entry("grpo.grpo_step", "megatron"),
    "linear_divergence": Entry("post_training.linear_divergence"),
    "linear_divergence_jsd": Entry("post_training.linear_divergence_jsd"),
    "post_training_long": Entry("post_training.post_training_long"),
    "hard_negative": Entry("ranking.hard_negative", "nemo"),
    "in_batch": Entry("ranking.in_batch", "nemo"),
    "in_batch_large": Entry("ranking.in_batch_large"),
    "experts": Entry("expert_kernels.experts", needs_gpu=True),
    "moe_128": Entry("experts.moe_128", "megatron", needs_gpu=True),
    "moe_8": Entry("experts.moe_8", "megatron"),
    "moe_64": Entry("experts.moe_64", "megatron"),
    "exact_balance": Entry("balance.exact_balance", "megatron"),
    "step_pool": Entry("training.step_pool", "nemo"),
    "step_pool_large": Entry("training.step_pool_large", "nemo"),
    "nemo_step": Entry("training.nemo_step", "nemo"),
}


def _missing(entry: Entry) -> str | None:
    gpus = torch.cuda.device_count()
    if entry.needs_gpu and not gpus:
        return "a GPU"
    if 0 < gpus < entry.ranks:
        return f"{entry.ranks} GPUs"
    return None if importlib.util.find_spec(entry.needs) else entry.needs


def bench_rank(name: str, shrink: int, rounds: int) -> dict[str, Any]:
    entry = CASES[name]
    module, _, function = entry.function.partition(".")
    make = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    if module == "training":  # NeMo sets up its own world, and the loop
        return make(shrink, rounds)
    if entry.shape:
        make = partial(make, shape=entry.shape)
    join_world(world_store())
    torch.manual_seed(0)
    return measure(make(local_device(), shrink), rounds, local_device())


def _format(result: dict[str, Any]) -> str:
    ours = result["rows"][0]["ms"]
    rows = [
        (row["name"], f"{row['ms']:,.{1 if row['ms'] >= 10 else 2}f}", f"{row['ms'] / ours:.2f}", f"{row['mib']:,.0f}")
        for row in result["rows"]
    ]
    note = f"\n(the gradients are {result['gradients']:,.0f} MiB)" if result["gradients"] else ""
    note += "".join(f"\nLeft out: {problem}." for problem in result.get("problems", ()))
    return f"\n{result['title']}\n{table([('', 'ms', 'x first', 'extra MiB'), *rows])}{note}"


def run(options: Namespace) -> int:
    if options.list:
        print("\n".join(CASES))
        return 0
    check_count("--rounds", options.rounds)
    check_choice("--shrink", options.shrink, (1, 2, 4, 8, 16, 32))
    if not (torch.cuda.is_available() or sys.platform == "linux"):
        raise ValueError("on a CPU, bench reads peak memory from /proc, which only Linux has")
    for name in options.cases:
        check_choice("a case", name, CASES)
        if missing := _missing(CASES[name]):
            raise ValueError(f"{name} needs {missing}")
    draw = importlib.import_module(f"{__name__}.plot").plot if options.plot else None  # fails now, if it must
    setting, results = describe(torch.device("cuda" if torch.cuda.is_available() else "cpu")), []
    print(f"{setting}\nForward plus backward: the median of {options.rounds} interleaved rounds.", flush=True)
    for name in options.cases or CASES:
        if missing := _missing(CASES[name]):
            print(f"\n{name} is left out: it needs {missing}.", flush=True)
            continue
        results.append(
            launch(bench_rank, {"name": name, "shrink": options.shrink, "rounds": options.rounds}, CASES[name].ranks)
        )
        print(_format(results[-1]), flush=True)
    if draw:
        draw(results, setting.splitlines()[-1], options.plot)
    return int(any(result.get("problems") for result in results))
