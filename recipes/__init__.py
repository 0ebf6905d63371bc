"""One file for each recipe, which holds its record. ``factories`` offers them to NeMo."""

from nemo_distloss._environment import records_in
from nemo_distloss.runs.config.recipe import Recipe


def recipes() -> dict[str, Recipe]:
    return records_in(__name__, "RECIPE", "factories")
