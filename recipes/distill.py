import dataclasses

from nemo_distloss.recipes import sft
from nemo_distloss.runs.config.recipe import LossChoice, OurLoss

_OF_THE_TEACHER = ("teacher_weight", "teacher_softcap", "teacher_is_split")
_OPTIONS = "kind beta temperature divergence_weight cross_entropy_weight average constant_length"
_LOSS = OurLoss("DistillationLoss", f"{_OPTIONS} {' '.join(_OF_THE_TEACHER)} mtp_weight")

RECIPE = dataclasses.replace(
    sft.RECIPE,
    summary="Teach a GPT the predictions of model.teacher, on the assistant's turns of conversations.",
    losses={"distillation": LossChoice(_LOSS, "DistillationLossReduction", fixed=_OF_THE_TEACHER)},
    needs_teacher=True,
)
