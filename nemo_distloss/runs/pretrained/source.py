"""Opens whatever ``model.source`` may name, outside a run. Only a NeMo checkpoint or an encoder needs NeMo."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core.transformer import TransformerConfig

from nemo_distloss._environment import require_nemo
from nemo_distloss.models.checkpoint.context import adapter_scale, describes_reward_model, read_context
from nemo_distloss.models.checkpoint.vetting import check_model_weights
from nemo_distloss.models.export.model import Origin
from nemo_distloss.models.hub import config as hub
from nemo_distloss.models.hub.embedder import read_embedder
from nemo_distloss.models.hub.load import Weights, has_own_head
from nemo_distloss.models.hub.tokenizer_files import has_tokenizer, open_saved_tokenizer, open_tokenizer
from nemo_distloss.models.hub.weight_files import WeightFiles
from nemo_distloss.models.layers.plain_gpt import GPTConfig
from nemo_distloss.models.source_weights import CheckpointWeights, SourceWeights
from nemo_distloss.runs.config.source import origin_of_source
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import nemo_checkpoint, run_of

TIED = "share_embeddings_and_output_weights"


@dataclass(frozen=True)
class Source:
    config_class: type[TransformerConfig]  # which has NeMo's ``configure_model``
    arguments: dict[str, Any]  # of that class
    vocab_size: int
    is_reward_model: bool
    tokenizer: Any  # that of transformers, or None
    origin: Origin
    weights: Callable[[], SourceWeights]  # which reads them
    model_class: type | None = None  # NeMo's, if it changes the model that its config builds, as Gemma's does

    def new_stage(self, config: TransformerConfig, vp_stage: int | None) -> Any:
        tokenizer = SimpleNamespace(vocab_size=self.vocab_size)  # which is all that is read of one
        if self.model_class is None:
            return config.configure_model(tokenizer, vp_stage=vp_stage)
        model = self.model_class(config, tokenizer=tokenizer)
        model.configure_model(**({} if vp_stage is None else {"vp_stage": vp_stage}))
        return model.module


def _class_and_arguments(model: Any) -> tuple[type[TransformerConfig], dict[str, Any]]:
    """Of the config of a model that is described for NeMo."""
    import fiddle as fdl

    arguments = fdl.ordered_arguments(model.config)
    built = {name: fdl.build(value) for name, value in arguments.items() if isinstance(value, fdl.Buildable)}
    return fdl.get_callable(model.config), arguments | built


def _own_model_class(model: Any, checkpoint: Path) -> type | None:
    import fiddle as fdl
    from nemo.collections import llm

    from nemo_distloss.models.layers.base import as_gpt_subclass
    from nemo_distloss.models.layers.encoder import EncoderModel

    kind = fdl.get_callable(model)
    if kind.forward not in (llm.GPTModel.forward, EncoderModel.forward):
        raise ValueError(f"{checkpoint} is a {kind.__name__}, whose forward is NeMo's and no part of a Megatron model")
    return None if kind.configure_model is llm.GPTModel.configure_model else as_gpt_subclass(kind)


def _on_the_hub(name: str) -> Source:
    found = hub.source_files(name)
    values = found[hub.CONFIG]
    family, settings = hub.read_model(name, values)
    if settings.get(TIED):
        settings[TIED] = not has_own_head(family, WeightFiles(name))
    if family.encoder:
        require_nemo()
        from nemo_distloss.models.nemo_configs import new_model

        embedder = {"pooled": True, "embedder": read_embedder(name).stored()}
        config = _class_and_arguments(new_model(family, settings | embedder))
    else:
        config = GPTConfig, GPTConfig.arguments(family, settings)
    tokenizer = open_tokenizer(name) if has_tokenizer(name) else None
    vocab_size = hub.parsed(values).vocab_size
    return Source(*config, vocab_size, family.is_reward_model, tokenizer, Origin(found), partial(Weights, name))


def _tokenizer_and_size(checkpoint: Path) -> tuple[Any, int]:
    """A run has saved its tokenizer. Another checkpoint names one."""
    from nemo_distloss.data.tokens.tokenizer import TextTokenizer
    from nemo_distloss.runs.config.data_arguments import stored_tokenizer

    if (run := run_of(checkpoint)) is not None:
        record = files.read_record(run)
        return open_saved_tokenizer(run / "tokenizer", record["tokenizer_files"]), record["model"]["vocab_size"]
    named = TextTokenizer(**stored_tokenizer(checkpoint))
    return named.tokenizer, named.vocab_size


def _in_a_checkpoint(checkpoint: Path, trusted: bool) -> Source:
    require_nemo()
    from nemo_distloss.models.nemo_configs import stored_model

    model = stored_model(checkpoint, trusted, routes_no_padding=True)
    model_class = _own_model_class(model, checkpoint)
    kind, arguments = _class_and_arguments(model)
    described = read_context(checkpoint)["model"]
    tokenizer, vocab_size = _tokenizer_and_size(checkpoint)

    def weights() -> SourceWeights:
        check_model_weights(checkpoint / "weights", trusted)
        return CheckpointWeights(checkpoint, adapter_scale(described))

    origin = origin_of_source(str(checkpoint), files.FORMAT)
    vocab_size = arguments.pop("vocab_size", None) or vocab_size
    return Source(
        kind, arguments, vocab_size, describes_reward_model(described), tokenizer, origin, weights, model_class
    )


def open_source(name: str, trusted: bool) -> Source:
    checkpoint = nemo_checkpoint(Path(name))
    return _on_the_hub(name) if checkpoint is None else _in_a_checkpoint(checkpoint, trusted)
