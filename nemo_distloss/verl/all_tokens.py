"""As verl's ``external_lib``, this name selects the same engine, and has it score masked tokens too.

verl's config takes no key of ours, so the engine reads the switch from the name.
"""
