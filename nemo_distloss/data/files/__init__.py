"""Turns a user's files into records."""
