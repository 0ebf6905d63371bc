"""What a recipe is put together from. A record imports neither NeMo nor torch, so it gives classes by their names."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from nemo_distloss.runs.config import schema

if TYPE_CHECKING:
    from nemo_distloss.losses import Loss

_HEAD_KEYS = ("fused_head", "schedule", "chunk_size", "skip_ignored")


@dataclass(frozen=True)
class OurLoss:
    """A class of ``nemo_distloss.losses``, which is not imported only to check a key's name."""

    name: str
    fields: str  # their names, which a test holds to the class
    defaults: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class LossChoice:
    """A value of ``loss=``. If ``default`` is a dataclass, its fields are the keys and its values their defaults."""

    default: "Loss | OurLoss"
    reduction: str | None = None  # takes the keys as its arguments; without one, the run trains on the loss itself
    fixed: tuple[str, ...] = ()  # fields that are no keys
    renamed: Mapping[str, str] = field(default_factory=dict)  # field: key
    head: Literal["sum", "per_token"] | None = "sum"  # what the loss asks of the fused head, if it uses one

    @cached_property
    def loss(self) -> "Loss":
        if not isinstance(self.default, OurLoss):
            return self.default
        return getattr(importlib.import_module("nemo_distloss.losses"), self.default.name)(**self.default.defaults)

    def key_names(self) -> list[str]:
        """Those of ``key_schema``, without importing torch."""
        names = self.default.fields.split() if isinstance(self.default, OurLoss) else self._fields()
        own = [self.renamed.get(name, name) for name in names if name not in self.fixed]
        return ["name", *(_HEAD_KEYS if self.head else ()), *own]

    def _fields(self) -> dict[str, dataclasses.Field[Any]]:
        """By their keys."""
        default: object = self.loss
        fields = dataclasses.fields(default) if dataclasses.is_dataclass(default) else ()
        return {self.renamed.get(each.name, each.name): each for each in fields if each.name not in self.fixed}

    def key_schema(self) -> type[schema.Loss]:
        from nemo_distloss.vocab.head.plan import HeadOptions, Schedule

        # OmegaConf knows neither a Literal nor a Sequence.
        plain_types: dict[object, object] = {Schedule: str, Sequence[int] | None: list[int] | None}
        keys = [(key, each.type, getattr(self.loss, each.name)) for key, each in self._fields().items()]
        if self.head:
            options = [(each.name, each.type, each.default) for each in dataclasses.fields(HeadOptions)]
            keys = [("fused_head", bool | str, "auto"), *options, *keys]
        typed = [(key, plain_types.get(kind, kind), default) for key, kind, default in keys]
        return dataclasses.make_dataclass("Loss", typed, bases=(schema.Loss,))

    def options(self, keys: schema.Loss) -> dict[str, Any]:
        """The reduction's arguments."""
        return {key: getattr(keys, key) for key in self._fields()}

    def head_options(self, keys: schema.Loss) -> dict[str, Any]:
        return {key: value for key, value in vars(keys).items() if key not in ("name", *self._fields())}

    def arguments(self, keys: schema.Loss) -> dict[str, Any]:
        """The loss's own."""
        fixed = {name: getattr(self.loss, name) for name in self.fixed}
        return fixed | {each.name: getattr(keys, key) for key, each in self._fields().items()}


@dataclass(frozen=True)
class Recipe:
    """A file in ``recipes`` holds one as ``RECIPE``. It becomes ``recipe=FILE`` and the factory ``distloss_FILE``."""

    summary: str
    losses: Mapping[str, LossChoice]  # the first is the default, unless a preset chooses
    data: str  # the data module
    data_keys: type[schema.Data] = schema.Data
    reads_prose: bool = False  # plain text, as its data module says too
    reads_indexed_files: bool = False  # Megatron's .bin and .idx
    tokenizer: str = "bytes"  # for a model that starts from scratch
    varying_lengths: bool = False  # each micro-batch is as long as its samples need
    encoder: bool = False
    embeds: bool = False  # its model pools each text into one vector
    scores: bool = False  # its model gives a score for each token, and no logits
    needs_experts: bool = False
    needs_teacher: bool = False
    takes_source: bool = True
    source_lr: float = 2e-5  # the default of trainer.lr with a model.source
    lora_lr: float | None = None  # and with model.lora too. Without one, the recipe takes no LoRA.
    callbacks: tuple[str, ...] = ()  # they run once the first weights are in place
    # What follows from the config for Megatron's model config, and for the data module's options:
    model_settings: Callable[[Any], dict[str, object]] = lambda config: {}
    data_options: Callable[[Any], dict[str, object]] = lambda config: {}


Recipes: TypeAlias = Mapping[str, Recipe]  # by their names
