"""Which of the assistant's turns are to be learnt, as the common trainers' files mark it."""

from collections.abc import Mapping
from typing import Any

from nemo_distloss.data.files.record import Record, shown

#: The flags of a message, each with the value that has its turn scored.
FLAGS = {
    "weight": True,  # OpenAI
    "loss": True,  # ms-swift and XTuner
    "loss_scale": True,  # ms-swift
    "loss_weight": True,  # LLaMA-Factory
    "loss_mask": True,  # verl
    "step_loss_mask": True,  # slime
    "train": True,  # Axolotl
    "training": True,  # Axolotl
    "trainable": True,  # Tinker
    "masked": False,  # torchtune
}
_NOT_IMPLEMENTED = {
    "mask": "which trainers read in opposite ways",
    **dict.fromkeys(("train_detail", "training_detail"), "but only whole turns are scored"),
}
_SPELT = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}


def _is_set(record: Record, key: str, value: Any) -> bool:
    number = _SPELT.get(value.strip().lower()) if isinstance(value, str) else value
    if number not in (0, 1):
        raise record.error(f"a message's {key!r} must be 0 or 1, or false or true, got {shown(value)}")
    return bool(number)


def is_scored(record: Record, message: Mapping[str, Any]) -> bool:
    if message["role"] != "assistant":
        return False
    fields = record.part(dict(message))
    for key, problem in _NOT_IMPLEMENTED.items():
        if fields.get(key) not in (None, []):
            raise record.error(f"a message has {key!r}, {problem}: give it a 'weight' of 0 or 1 instead")
    given = {key: value for key in FLAGS if (value := fields.get(key)) is not None}
    verdicts = {_is_set(record, key, value) == FLAGS[key] for key, value in given.items()}
    if len(verdicts) > 1:
        raise record.error(f"a message's flags disagree on whether it is scored: {shown(given)}")
    return False not in verdicts
