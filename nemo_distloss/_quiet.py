"""NeMo's checkpointing depends on pynvml, which warns at torch's import of something that no user can change."""

import warnings

warnings.filterwarnings("ignore", "The pynvml package is deprecated", FutureWarning)
