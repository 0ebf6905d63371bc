"""Programs are written against the names, signatures and keys that the docs show. A line leaves only with them."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import nemo_distloss
from nemo_distloss.cli.main import _parser
from nemo_distloss.recipes import factories, recipes
from nemo_distloss.runs.config.compose import load

PINNED = Path(__file__).with_name("public_surface.txt")
METHODS = {
    "DistLoss": [],
    "ExpertBias": ["update"],
    "Embedding1D": ["from_native_module", "forward", "sharded_state_dict"],
    "VocabParallelEmbedding1D": ["from_native_module", "forward", "sharded_state_dict"],
    "FusedHead": ["on"],
    "Head": [
        "from_logits",
        "from_hidden",
        "cross_entropy",
        "token_log_probs",
        "sum_over_tokens",
        "log_probs_at",
        "divergence",
        "sum_cross_entropy",
        "sum_divergence",
    ],
    "Loss": ["counts", "terms", "weight", "report"],
    "MoeLayer": ["forward", "choose"],
    "Objective": ["count", "loss_func", "reduce", "metrics"],
    "ScoreHistogram": ["from_json", "__call__"],
}


def arguments(name, function):
    """One line for each argument, so that a new one changes no other line."""
    yield name
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        place = position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "keyword"
        default = getattr(parameter.default, "__name__", repr(parameter.default))
        yield f"{name} {place} {parameter.name}" + ("" if parameter.default is parameter.empty else f"={default}")


def keys(prefix, values):
    for key, value in values.items():
        yield from keys(f"{prefix}{key}.", value) if isinstance(value, dict) else [f"{prefix}{key}={value}"]


def surface():
    for suffix in ("", ".losses", ".moe", ".rl", ".megatron", ".models", ".nemo", ".cpu"):
        module = importlib.import_module(f"nemo_distloss{suffix}")
        for name in module.__all__:
            member = getattr(module, name)
            if name == "LossReduction":  # only checkpoints name it
                continue
            if name == "Head":  # its factories make one
                yield f"{module.__name__}.{name}"
            else:
                made_by = member.__init__ if inspect.isclass(member) and not issubclass(member, tuple) else member
                yield from arguments(f"{module.__name__}.{name}", made_by)
            for method in METHODS.get(name, ()):
                yield from arguments(f"{module.__name__}.{name}.{method}", getattr(member, method))
    yield from (f"nemo_distloss.{name}" for name in nemo_distloss._NEMO_NAMES if getattr(nemo_distloss, name))
    for name in filter(lambda name: name.startswith("distloss"), vars(factories)):
        yield from arguments(f"factory {name}", getattr(factories, name))
    for recipe, parts in recipes().items():
        for loss in parts.losses:
            overrides = [f"recipe={recipe}", f"loss={loss}", *["model.teacher=gpt2"] * parts.needs_teacher]
            yield from keys(f"config {recipe} {loss} ", dataclasses.asdict(load(recipes(), overrides)))
    yield from (f"preset {path.parent.name}={path.stem}" for path in (PINNED.parents[1] / "configs").glob("*/*.yaml"))
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        yield from (f"command {command} {' '.join(action.option_strings) or action.dest}" for action in parser._actions)


def test_the_surface_is_the_pinned_one():
    """After adding to it on purpose: python -m tests.test_public_surface"""
    assert set(surface()) == set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*surface(), *PINNED.read_text().splitlines()})))
