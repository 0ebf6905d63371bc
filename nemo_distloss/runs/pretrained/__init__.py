"""``from_pretrained`` and ``save_pretrained``, which ``nemo_distloss.models`` offers. A source may be a run."""

from nemo_distloss._environment import import_megatron

import_megatron()

from nemo_distloss.runs.pretrained.load import from_pretrained  # noqa: E402
from nemo_distloss.runs.pretrained.save import save_pretrained  # noqa: E402

__all__ = ["from_pretrained", "save_pretrained"]
