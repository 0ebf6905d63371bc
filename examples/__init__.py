"""Programs that the docs refer to. This file keeps them ahead of another package's `examples`."""
