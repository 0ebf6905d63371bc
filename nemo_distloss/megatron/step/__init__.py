"""Runs a step: its context, its counts, its loss and its reports."""
