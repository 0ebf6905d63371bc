"""``nemo-distloss train | show | plan | eval | check | bench | export``. Each imports what it needs when it runs."""

import argparse
import importlib
import importlib.util
import re
import sys
from collections.abc import Sequence

from nemo_distloss import __version__
from nemo_distloss._errors import one_line
from nemo_distloss.cli.help import EVAL_HELP, PLAN_HELP, SHOW_HELP, Parser, train_help


def _add_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help="a run's out_dir, or a checkpoint in it")
    command.add_argument("--checkpoint", metavar="WHICH", help="last (the default), best, or the step of a kept one")


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="nemo-distloss", description="Exact losses for Megatron-Core and NeMo 2.", more=train_help)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command")

    train = commands.add_parser("train", help="run a recipe; the same command resumes it", more=train_help)
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as recipe=moe parallel.dp=2 out_dir=DIR")
    train.add_argument("--config", metavar="FILE", help="a YAML file with the same keys, and Hydra's defaults list")
    train.add_argument("--print-config", action="store_true", help="print every key's value, and stop")

    show = commands.add_parser("show", help="print samples as the model gets them", more=lambda: SHOW_HELP)
    show.add_argument("overrides", nargs="*", metavar="KEY=VALUE | RUN", help="the keys of train, or a run's out_dir")
    show.add_argument("--config", metavar="FILE", help="a YAML file, as for train")
    show.add_argument("--samples", type=int, default=3, metavar="N", help="how many to print (default: 3)")

    plan = commands.add_parser("plan", help="say what the head will cost, and what is refused", more=lambda: PLAN_HELP)
    plan.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE | RECIPE", help="sizes, a NeMo recipe, or train's keys"
    )
    plan.add_argument("--config", metavar="FILE", help="a YAML file, as for train")

    evaluate = commands.add_parser(
        "eval", help="score a run on its held-out data, or on a file", more=lambda: EVAL_HELP
    )
    _add_run(evaluate)
    evaluate.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.path=FILE parallel.tp=2")

    check = commands.add_parser("check", help="compare the ops and losses with the dense fp64 formula at a layout")
    for name in ("tp", "cp", "pp", "ep"):
        check.add_argument(f"--{name}", type=int, default=1)
    check.add_argument("--dp", type=int, help="default: 1, or under torchrun the ranks that are left")
    check.add_argument("--gloo", action="store_true", help="use gloo and not NCCL, so that ranks can share a GPU")
    check.add_argument(
        "--loss", metavar="IMPORT.PATH", help="check this MegatronLossReduction, Loss or loss_func instead"
    )
    check.add_argument("--step", action="store_true", help="check forward_backward with max_tokens instead")
    check.add_argument("--per-token", action="store_true", help="with --loss or --step: set calculate_per_token_loss")
    check.add_argument("--no-callback", action="store_true", help="with --loss: run one of ours without DistLoss")

    bench = commands.add_parser("bench", help="time and memory, beside the peers that are installed")
    bench.add_argument("cases", nargs="*", metavar="CASE", help="default: all that can run here")
    bench.add_argument("--list", action="store_true", help="name the cases, and stop")
    bench.add_argument("--rounds", type=int, default=5, help="timed rounds of each contender (default: 5)")
    bench.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the sizes by N, for a quick look")
    bench.add_argument("--plot", metavar="FILE.png", help="draw time and memory")

    export = commands.add_parser("export", help="write a run's model as a folder for transformers")
    _add_run(export)
    export.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    export.add_argument("--adapter", action="store_true", help="write a LoRA run as an adapter for peft, unmerged")
    export.add_argument("--trust-checkpoint", action="store_true", help="let the checkpoint run code")
    return parser


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if options.command in ("train", "show", "plan", "eval"):  # overrides may stand on both sides of a flag
        options.overrides += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return options


def _check_keys(options: argparse.Namespace) -> None:
    """Refuse a mistyped key before the command imports torch. Without Hydra, the command says what to install."""
    words = getattr(options, "overrides", [])
    file = getattr(options, "config", None)
    # The other commands also take a run's folder, sizes, or one of NeMo's recipes.
    are_keys = words and all(re.match(r"(\w+\.[\w.]+|recipe|model|out_dir)=", word) for word in words)
    if options.command != "train" and not are_keys:
        return
    if not importlib.util.find_spec("hydra"):
        return
    from nemo_distloss.recipes import recipes
    from nemo_distloss.runs.config.keys import check_keys_exist
    from nemo_distloss.runs.config.settings import read_settings

    check_keys_exist(recipes(), read_settings(words, file))


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    if options.version or options.command is None:
        print(__version__ if options.version else _parser().format_help())
        return 0
    try:
        _check_keys(options)
        return importlib.import_module(f"nemo_distloss.cli.{options.command}").run(options)
    except Exception as error:
        if (line := one_line(error)) is None:
            raise
        print(f"error: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
