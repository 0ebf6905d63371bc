"""The ``nemo-distloss`` command."""
