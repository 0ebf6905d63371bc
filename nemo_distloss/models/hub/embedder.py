"""How an encoder's tokens become a text's embedding, as sentence-transformers' files say it, and back."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from nemo_distloss.models.hub.json_files import Json, read_json

#: Ours for each of sentence-transformers' modes that is implemented.
_POOLINGS = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
POOLINGS = tuple(_POOLINGS.values())
SENTENCE_CONFIG = "sentence_bert_config.json"
_MODULES = "modules.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
# Older releases have a flag for each mode, and the newer ones still read those.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_NAMES_OF_ROLES = [name for names in _PROMPT_NAMES.values() for name in names]
_READ_OR_INERT = ("max_seq_length", "do_lower_case", "unpad_inputs")
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


@dataclass(frozen=True)
class Embedder:
    """The defaults are those of a model that has none of the files."""

    pooling: str = "mean"
    pools_prompt: bool = True
    normalizes: bool = True  # in use; training is on cosines either way
    lower_case: bool = False
    max_seq_length: int | None = None  # in use, if it is not the source's
    model_config: Json = field(default_factory=dict)  # its prompts, its similarity and whatever else is carried along

    @staticmethod
    def of(stored: Json | None) -> "Embedder":
        return Embedder(**stored or {})

    def stored(self) -> Json | None:
        """For a config and a run's record. Those of earlier releases have none."""
        return None if self == Embedder() else dataclasses.asdict(self)

    def prompt_name(self, role: str) -> str | None:
        """That of a ``"query"`` or of a ``"document"``: its own, or else a default that is neither's."""
        prompts = self.model_config.get("prompts") or {}
        default = self.model_config.get("default_prompt_name")
        names = [*_PROMPT_NAMES[role], *([] if default in _NAMES_OF_ROLES else [default])]
        return next((name for name in names if prompts.get(name)), None)

    def prompt(self, role: str) -> str:
        name = self.prompt_name(role)
        return "" if name is None else self.model_config["prompts"][name]

    def with_prompt(self, role: str, prompt: str) -> "Embedder":
        """Both roles' prompts then stand under the names that ``encode_query`` and ``encode_document`` read."""
        prompts = dict(self.model_config.get("prompts") or {})
        for each, names in _PROMPT_NAMES.items():
            value = prompt if each == role else self.prompt(each)
            prompts |= {name: value for name in names if name == each or name in prompts}
        config = self.model_config | {"prompts": prompts}
        if not prompt and config.get("default_prompt_name") not in _NAMES_OF_ROLES:  # it would stand in for none
            config.pop("default_prompt_name", None)
        return dataclasses.replace(self, model_config=config)

    def files(self, width: int, source_length: int) -> dict[str, object]:
        modules = {"": "Transformer", "1_Pooling": "Pooling"} | (
            {"2_Normalize": "Normalize"} if self.normalizes else {}
        )
        pooling: Json = {_FLAGS[mode]: ours == self.pooling for mode, ours in _POOLINGS.items()}
        if not self.pools_prompt:
            pooling["include_prompt"] = False
        return {
            _MODULES: [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (path, kind) in enumerate(modules.items())
            ],
            SENTENCE_CONFIG: {"max_seq_length": self.max_seq_length or source_length, "do_lower_case": self.lower_case},
            "1_Pooling/config.json": {"word_embedding_dimension": width, **pooling},
            **({_MODEL_CONFIG: self.model_config} if self.model_config else {}),
        }


def _kinds(name: str, modules: list[Any]) -> list[str]:
    """The names of the modules' classes. The package has moved them from release to release."""
    if not all(isinstance(each, dict) and {"type", "path"} <= each.keys() for each in modules):
        raise ValueError(f"the {_MODULES} of {name} is damaged: each module needs a type and a path")
    types = [str(module["type"]) for module in modules]
    kinds = [each.rpartition(".")[2] if each.startswith("sentence_transformers.") else each for each in types]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0]["path"]:
        raise ValueError(
            f"{name} has the modules {', '.join(kinds)}. Only a Transformer in the folder itself, "
            "Pooling and an optional Normalize are implemented, in that order."
        )
    return kinds


def _pooling(config: Json) -> str:
    """One that is not implemented keeps its own name, for an error if no key replaces it."""
    modes = config.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if config.get(flag)] or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    return _POOLINGS.get(mode, mode)


def _model_config(name: str) -> Json:
    config = read_json(name, _MODEL_CONFIG) or {}
    if config.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise ValueError(f"{name} is a {config['model_type']}, and only a SentenceTransformer is implemented")
    prompts = config.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise ValueError(f"the prompts in the {_MODEL_CONFIG} of {name} must be texts by their names, got {prompts!r}")
    return {key: value for key, value in config.items() if key != "__version__"}


def read_embedder(name: str) -> Embedder:
    """Of a folder, or of a model on the hub."""
    modules = read_json(name, _MODULES, list)
    if modules is None:
        return Embedder()
    kinds = _kinds(name, modules)
    pooling_file = str(PurePosixPath(str(modules[1]["path"]), "config.json"))
    if (pooling := read_json(name, pooling_file)) is None:
        raise ValueError(f"{name} has no {pooling_file}, which its {_MODULES} asks for")
    transformer = read_json(name, SENTENCE_CONFIG) or {}
    for key, value in transformer.items():
        if value and key not in _READ_OR_INERT and value != _PLAIN_TRANSFORMER.get(key):
            raise ValueError(f"{name} has {key}={value!r} in its {SENTENCE_CONFIG}, which is not implemented")
    return Embedder(
        pooling=_pooling(pooling),
        pools_prompt=bool(pooling.get("include_prompt", True)),
        normalizes="Normalize" in kinds,
        lower_case=bool(transformer.get("do_lower_case")),
        model_config=_model_config(name),
    )
