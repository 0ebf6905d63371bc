"""Python imports this as it starts, if this folder is on its path."""

from tests.null_gpu.values import install

install()
