"""Settings that transformers and Megatron spell so differently that a table of names will not do."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Settings = Mapping[str, Any]  # fields of a Megatron config, with the activation by name


class Translation(NamedTuple):
    keys: tuple[str, ...]  # of transformers' config
    read: Callable[[Any], dict[str, Any]]  # from that config to Megatron's fields
    write: Callable[[Settings], dict[str, Any]]  # and back, as near as it can; export then reads it again to compare


# Llama 3.1's scaling of the rotary frequencies. NeMo's field: transformers' key.
LLAMA3_SCALING = {
    "scale_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_max_position_embeddings",
}
_SCALINGS = {"default": {}, "linear": {"seq_len_interpolation_factor": "factor"}, "llama3": LLAMA3_SCALING}
_ALL_ROTATED = "partial_rotary_factor", 1.0


def _read_scaling(config: Any) -> dict[str, Any]:
    scaling = dict(getattr(config, "rope_scaling", None) or {})
    kind = scaling.pop("rope_type", scaling.pop("type", "default"))
    if not hasattr(config, "rope_theta"):  # transformers 5 has it among these, and the share of rotated columns too
        scaling = {key: value for key, value in scaling.items() if key != "rope_theta" and (key, value) != _ALL_ROTATED}
    names = _SCALINGS.get(kind)
    if names is None or set(scaling) != set(names.values()):
        spelling = "rope_parameters" if getattr(config, "rope_parameters", None) else "rope_scaling"
        raise ValueError(
            f"has {spelling}={getattr(config, spelling)}, and only the kinds {', '.join(_SCALINGS)} are implemented, "
            "with their usual keys"
        )
    return {ours: scaling[theirs] for ours, theirs in names.items()}


def _write_scaling(settings: Settings) -> dict[str, Any]:
    for kind, names in _SCALINGS.items():
        if any(settings.get(ours) for ours in names):
            return {"rope_scaling": {"rope_type": kind} | {theirs: settings[ours] for ours, theirs in names.items()}}
    return {"rope_scaling": None}


ROTARY_SCALING = Translation(("rope_scaling", "rope_parameters"), _read_scaling, _write_scaling)


def _read_window(config: Any) -> dict[str, Any]:
    """transformers counts the token itself, and Megatron those to its left and right."""
    return {"window_size": (config.sliding_window - 1, 0)} if config.sliding_window else {}


def _write_window(settings: Settings) -> dict[str, Any]:
    return {"sliding_window": settings["window_size"][0] + 1 if settings.get("window_size") else None}


def _write_optional_window(settings: Settings) -> dict[str, Any]:
    return _write_window(settings) | {"use_sliding_window": bool(settings.get("window_size"))}


def _read_layered_window(config: Any) -> dict[str, Any]:
    slides = [int(kind == "sliding_attention") for kind in config.layer_types]
    if set(config.layer_types) - {"full_attention", "sliding_attention"} or (any(slides) and not config.sliding_window):
        raise ValueError(f"has layer_types={config.layer_types} with sliding_window={config.sliding_window}")
    if not any(slides):
        return {}
    return _read_window(config) | {"window_attn_skip_freq": None if all(slides) else slides}


def _write_layered_window(settings: Settings) -> dict[str, Any]:
    slides = settings.get("window_attn_skip_freq")
    if not isinstance(slides, list):
        slides = [settings.get("window_size")] * settings["num_layers"]
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return _write_optional_window(settings) | {"layer_types": kinds}


WINDOW = Translation(("sliding_window",), _read_window, _write_window)
OPTIONAL_WINDOW = Translation(("sliding_window", "use_sliding_window"), _read_window, _write_optional_window)
LAYERED_WINDOW = Translation(
    (*OPTIONAL_WINDOW.keys, "max_window_layers", "layer_types"), _read_layered_window, _write_layered_window
)
NORMALISED_TOP_K = Translation(
    ("norm_topk_prob",),
    lambda config: {"moe_router_pre_softmax": not config.norm_topk_prob},
    lambda settings: {"norm_topk_prob": not settings["moe_router_pre_softmax"]},
)
