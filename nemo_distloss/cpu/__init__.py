"""Lets Megatron and NeMo run without a GPU. Importing it changes nothing."""

from nemo_distloss.cpu.mode import enable

__all__ = ["enable"]
