"""Readers of users' files, and the data modules over them. Internal; the recipes' ``data`` keys are the interface."""
