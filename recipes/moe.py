from dataclasses import replace

from nemo_distloss.recipes import gpt

RECIPE = replace(gpt.RECIPE, summary="Pretrain a GPT with experts.", needs_experts=True, takes_source=False)
