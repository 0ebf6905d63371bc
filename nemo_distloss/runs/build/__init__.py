"""Turns a config into one of NeMo's recipes."""
