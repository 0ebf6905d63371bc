"""``python -m nemo_distloss``, which is how ``torchrun`` starts the command."""

import sys

from nemo_distloss.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
